"""Makes a drop-in module count as the stock one, for tools that know modules by their class."""

import abc


class DropIn(abc.ABCMeta):
    """The metaclass of a drop-in, which compares and hashes as the stock class that it extends.

    Attribution, quantisation and FLOP counting look up `type(module)` in a table of rules, and some
    skip a module that they do not find. A user's subclass of a drop-in equals only itself, as a
    subclass of the stock class does.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is torch_class(cls)

    def __hash__(cls) -> int:
        return type.__hash__(torch_class(cls))

    # ABCMeta is the base so that a subclass may also be an ABC. Its own checks cache their answers
    # by equality, and would take a stock module for a drop-in.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


def torch_class(cls: type) -> type:
    """The class of torch.nn that `cls` stands in for, or else `cls` itself."""
    bases = cls.__bases__
    is_drop_in = isinstance(cls, DropIn) and not any(isinstance(base, DropIn) for base in bases)
    return bases[0] if is_drop_in else cls
