"""The calls that are more than ops: of Linears, convolutions, pools, shortcuts and losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchops._fuse import layers, loss_adapter, pooling, products, report, sizes
from torchops._fuse.deferred import Deferred, is_unshared
from torchops._fuse.ops import BIAS, TENSORS, UNBIND, Op, Product, is_dense
from torchops._fuse.readers import only_multiplies
from torchops._fuse.recompute import is_product, is_unhooked
from torchops._fuse.running import OTHER, Running
from torchops._fuse.sites import loss
from torchops._fuse.twins import Step
from torchops._torch_private import (
    can_add_saved_tensors_hooks,
    count_dispatch_modes,
    has_function_mode,
    is_any_autocast_enabled,
    runs_only_forward,
)

NOT_CALLED = object()


class Roles(Running):
    """A step's roles are only what the survey expected, so each is checked against the callee."""

    def in_role(self, step: Step, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call's result, or `NOT_CALLED` if it is left to be made as any other."""
        roles, is_fed = step.roles, bool(args) and is_unshared(args[0])
        if is_fed and "product" in roles:
            narrows = is_any_autocast_enabled() and (
                _are_plain(args[1:2]) if callee is F.linear else only_multiplies(callee)
            )
            is_linear = self.twins.recompute and is_product(callee, True) and is_unhooked(callee)
            if self.choose(is_linear):
                return self._feed(step, callee, args, kwargs, narrows)
            if self.choose(narrows):
                self.flush(args[0], Product.LINEAR)
                return self._multiply(step, callee, args, kwargs)
            if self.twins.recompute:
                self.decline(step, report.NO_PRODUCT, id(callee))
        if is_fed and "convolution" in roles:
            product = layers.as_convolution(callee)
            if self.choose(product is not None) and self.starts_with_norm():
                self.flush(args[0], product or Product.CONVOLUTION)
        if "shortcut" in roles and not kwargs:
            args = (*map(self.real, args),)
            if self.starts_with_norm() and self.choose(self._may_wait_for(callee)):
                return callee(*args)
        if "loss" in roles:
            return self._loss(step, callee, args, kwargs)
        if "cast" in roles and len(args) == 1 and not (kwargs or self.queued):
            return self._share_cast(step, callee, self.real(args[0]))
        if "linear" in roles and isinstance(callee, nn.Linear):
            return self._multiply(step, callee, args, kwargs)
        return NOT_CALLED

    def convolve(self, step: Step, op: Op, values: list[Any], names: Any) -> Any:
        """Runs a convolution. Its bias becomes a step, if that would be a pass of its own."""
        values, _ = self.realized(values, {})
        given: Any = op.named(values, names)
        x, weight, bias = map(given.get, ("input", "weight", "bias"))
        if self.choose(has_function_mode()):
            reason = report.MODE
        elif bias is None or type(x) not in TENSORS or not products.adds_bias_apart(x):
            reason = report.OWN_BIAS if type(x) in TENSORS else report.UNUSUAL
        elif not (reason := products.obstacle(x, weight, bias, step.least, given)):
            result = op([None if each is bias else each for each in values], names)
            return self._add_bias(step, result, bias.view(-1, *[1] * (weight.dim() - 2)))
        self.decline(step, reason, self.owner)
        return op(values, names)

    def pool(self, step: Step, op: Op, values: list[Any], names: Any) -> Any:
        values, _ = self.realized(values, {})
        given, site = op.named(values, names), step.site(self.owner)
        is_usual = len(given) == len(values) and op.keywords.issuperset(names)
        if self.choose(has_function_mode()):
            reason = report.MODE
        elif not (geometry := is_usual and pooling.sizes_of(op, given)):
            reason = report.OTHER_POOL
        elif (x := given["input"]).numel() < step.least[x.is_cuda]:
            reason = report.TOO_SMALL
        elif (result := pooling.tiled(x, *geometry)) is not None:
            self.count(site, pooling.TILED)
            return result
        elif x.requires_grad and torch.is_grad_enabled() and can_add_saved_tensors_hooks():
            self.count(site, pooling.INDICES_ONLY)
            return pooling.without_saving_input(op, given)
        else:
            reason = report.NO_RECIPE
        self.note(site, reason)
        return op(values, names)

    def unbind(self, step: Step, values: list[Any], names: Any) -> Any:
        values, _ = self.realized(values, {})
        x, axis = values[0], values[1] if values[1:] else 0
        is_usual = len(values) < 3 and names in ((), ("dim",)) and type(axis) is int
        if not (is_usual and type(x) in TENSORS and is_dense(x)) or has_function_mode():
            reason = report.UNUSUAL
        elif x.numel() < step.least[x.is_cuda]:
            reason = report.TOO_SMALL
        elif parts := products.unbind_as_stored(x, axis):
            self.count(step.site(self.owner), products.UNBIND)
            return parts
        else:
            reason = report.NO_COPY
        self.decline(step, reason, self.owner)
        return UNBIND(values, names)

    def _add_bias(self, step: Step, product: Tensor, bias: Tensor) -> Deferred:
        self.size = product.numel()
        return self.add(step, BIAS, [product, bias], ())

    def _multiply(self, step: Step, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a layer. A stock Linear may be padded, or leave its bias as a step."""
        args, kwargs = self.realized(args, kwargs)
        sites = "linear" in step.roles and len(args) == 1 and not kwargs and step.linear(layer)
        if not (sites and (sites.bias or sites.padded)):
            return layer(*args, **kwargs)
        is_plain = products.is_stock_linear(layer) and runs_only_forward(layer)
        # A mode would see other products, and a policy of selective checkpointing would miss them.
        if not self.choose(is_plain and not (has_function_mode() or count_dispatch_modes())):
            self.note(sites.padded or sites.bias, report.MODE if is_plain else report.NO_PRODUCT)
            return layer(*args)
        tensors = x, weight, bias = args[0], layer.weight, layer.bias
        if sites.padded:
            self.note(sites.padded, reason := products.obstacle_to_padding(*tensors))
            if not reason:
                sites.padded.count(products.PADDED)
                return products.padded_linear(*tensors)
        if sites.bias:
            if not (reason := products.obstacle(*tensors, step.least, {})):
                result = self._add_bias(step, F.linear(x, weight), bias)
                result.owner = id(layer)
                return result
            self.note(sites.bias, reason)
        return F.linear(*tensors)

    def _feed(self, step: Step, product: Any, args: Any, kwargs: Any, narrows: bool) -> Any:
        """Calls a Linear on a result that nothing else will read, and that it may recompute."""
        recipe = self.flush(args[0], Product.LINEAR if self.choose(narrows) else None)
        # Only the innermost hooks apply, and ours would hide those of checkpointing or offloading.
        if not (recipe and can_add_saved_tensors_hooks()):
            self.decline(step, report.NO_RECIPE, id(product))
            return self._multiply(step, product, args, kwargs)
        with recipe:
            result = self._multiply(step, product, args, kwargs)
        if not recipe.uses:
            self.decline(step, report.NOT_SAVED, id(product))
        elif site := step.site(id(product)):
            site.count(recipe.pattern)
        return result

    def _share_cast(self, step: Step, product: Any, x: Any) -> Any:
        """Calls a Linear. Autocast would cast x again for each one that reads it."""
        site: Any = step.of_casts
        is_wide = type(x) is Tensor and x.dtype is torch.float32 and (x.is_cuda or x.is_cpu)
        if not (is_wide and torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu")):
            reason = report.NO_CAST
        elif x.numel() < sizes.LONE_NORM[x.is_cuda] or not is_dense(x):
            reason = report.TOO_SMALL
        elif self.choose(
            is_product(product, False) and only_multiplies(product) and not has_function_mode()
        ):
            if self.cast and self.cast[0] is x:
                site.count(site.pattern)
            else:
                self.cast = x, x.to(torch.get_autocast_dtype(device))
            self.outcomes |= OTHER
            return product(self.cast[1])
        else:
            reason = report.NO_PRODUCT
        self.note(site, reason)
        return self._multiply(step, product, (x,), {})

    def _loss(self, step: Step, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = self.realized(args, kwargs)
        logits, site = kwargs.get("logits", args and args[0]), step.site(self.owner)
        if not self.choose(loss_adapter.takes(callee, logits) and not has_function_mode()):
            self.note(site, report.OWN_LOSS)
        elif logits.numel() < sizes.LOSS[logits.is_cuda]:
            self.note(site, report.TOO_SMALL)
        elif site:
            self.note(site, report.REFUSED)
            logits = loss_adapter.Logits.of(logits, logits.dtype, lambda: site.count(loss.PATTERN))
            if "logits" in kwargs:
                return callee(*args, **kwargs | {"logits": logits})
            return callee(logits, *args[1:], **kwargs)
        return callee(*args, **kwargs)

    def _may_wait_for(self, layer: Any) -> bool:
        """Not under checkpointing, whose second run may end at the norm, and skip the layer."""
        operands = {id(x) for node in self.queued for x in node.args}
        return can_add_saved_tensors_hooks() and layers.is_shortcut(layer, operands)


def _are_plain(weights: Any) -> bool:
    """A tensor subclass might not cast the input that it multiplies."""
    return TENSORS.issuperset(map(type, weights))
