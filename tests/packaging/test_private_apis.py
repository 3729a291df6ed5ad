"""Only torchops/_torch_private.py may name a private PyTorch API.

The scan cannot tell an object's type. So it takes any name with a leading underscore for PyTorch's,
unless the same file defines it, it is one of our dispatcher ops, or it is listed here.
"""

import ast
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[2] / "torchops"
OF_PYTHON = {"_fields", "_getframe", "_replace"}
OF_TORCHOPS = {"_look_outside", "_state"}  # attributes that one file takes of another's class
# PyTorch's attributes that a class could inherit, or a string could hand to getattr.
ATTRIBUTES = {*dir(torch.Tensor), *dir(torch.nn.Conv2d(1, 1, 1, device="meta"))}
ATTRIBUTES |= {"_local_tensor", "_qualified_op_name", "_schema"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """The file's functions and classes, and the attributes that it sets on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def names_in(node, own):
    """The dotted names in this node that may be PyTorch's."""
    match node:
        case ast.Attribute(ast.Name("self"), name):  # which a base class of ours may define
            yield from ATTRIBUTES.intersection([name]) - own
        case ast.Attribute(owner, name):
            path = ast.unparse(owner)
            is_our_op = path in ("ops", "torch.ops.torchops")
            if not is_our_op and (name not in own or path.startswith("torch")):
                yield name
        case ast.Import(aliases):
            yield from (alias.name for alias in aliases if alias.name.startswith("torch."))
        case ast.ImportFrom(str(module), aliases) if module.partition(".")[0] == "torch":
            yield from (f"{module}.{alias.name}" for alias in aliases)
        case ast.Constant(str(text)):
            yield from re.findall(r"\btorch(?:\.\w+)+", text)
            yield from ATTRIBUTES.intersection(re.findall(r"(?:^|\.)(\w+)", text))


def private_apis(source):
    tree = ast.parse(source)
    own = {*defined_in(tree), *OF_PYTHON, *OF_TORCHOPS}
    return [
        f"{node.lineno}: {name}"
        for node in ast.walk(tree)
        for name in names_in(node, own)
        if any(map(is_private, name.split(".")))
    ]


def test_one_file_has_them_all():
    files = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "_torch_private.py"})
    assert files
    found = [
        f"{file.relative_to(PACKAGE)}:{use}"
        for file in files
        for use in private_apis(file.read_text(encoding="utf-8"))
    ]
    assert not found, "move these to torchops/_torch_private.py:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DisableTorchFunction()",
        "import torch._dynamo",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch.autograd.graph import _engine_run_backward",
        "x._version",
        "self._modules",
        "vars(module)['_forward_hooks']",
        "Getter('{owner}._modules[{key}]')",
        "sys.modules.get('torch._dynamo.utils')",
    ],
)
def test_the_scan_finds(source):
    assert private_apis(source)
