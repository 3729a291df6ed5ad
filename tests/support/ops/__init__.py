"""One description for each op family. Every file in this folder is found, and none is listed.

A description defines, with the parts in tests/support/description.py:

    OPS       an `Op` for each dispatcher op. A key may be several names, with spaces between them.
              The `_check` twin of a key's first op comes with it.
    EXAMPLES  an `Example` for each name, if the family has a public function.
    COLUMN    its column in docs/features.md, as in networks.py, if that is not "fused".
"""

import importlib
import pkgutil

FAMILIES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}
# By family, for those that have any.
EXAMPLES = {
    name: family.EXAMPLES for name, family in FAMILIES.items() if hasattr(family, "EXAMPLES")
}
EVERY_EXAMPLE = {
    f"{family}: {name}": example
    for family, examples in EXAMPLES.items()
    for name, example in examples.items()
}
