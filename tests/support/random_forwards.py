"""Writes a random module: its forward has sites among aliases, writes, branches and errors."""

import contextlib
import linecache
import random
import textwrap

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
VARIABLES = "abcd"

PRELUDE = f"""
def swish(x, beta=1.0):
    return x * torch.sigmoid(beta * x)

def scale_in_place(x, k):
    x *= k
    return x

def unless_flat(x, y):
    if x.dim() < 2:
        return x
    return x * y + 1

class Quick(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand({WIDTH}))

    def forward(self, x):
        return x * self.gamma

class Meddler(nn.Linear):
    "It writes to what its parent has kept."

    def forward(self, x):
        for kept in self.kept:
            kept.detach().mul_(0.5)
        return super().forward(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.up = nn.Linear({WIDTH}, {WIDTH}), nn.Linear({WIDTH}, {WIDTH})
        self.wide, self.meddler = nn.Linear({WIDTH}, {2 * WIDTH}), Meddler({WIDTH}, {WIDTH})
        self.conv = nn.Conv1d(ROWS, ROWS, 1, groups=ROWS // 2)
        self.relu, self.relu_ = nn.ReLU(), nn.ReLU(inplace=True)
        self.silu, self.silu_ = nn.SiLU(), nn.SiLU(inplace=True)
        self.leaky, self.gelu, self.quick = nn.LeakyReLU(0.2), nn.GELU(), Quick()
        self.same, self.idle, self.drop = nn.Identity(), nn.Dropout(0.0), nn.Dropout(0.3)
        self.scale, self.bias = Scale(), nn.Parameter(torch.randn({WIDTH}))
        self.mlp = nn.Sequential(nn.Linear({WIDTH}, 8), Quick(), nn.Linear(8, {WIDTH}))
        self.bn, self.gn = nn.BatchNorm1d({WIDTH}, eps=0.1), nn.GroupNorm(2, {WIDTH}, eps=0.1)
        self.shortcut = nn.Sequential(nn.BatchNorm1d({WIDTH}, eps=0.1, momentum=None))
        self.k, self.flag, self.log, self.kept = 0.7, True, [], []
        self.meddler.kept = self.kept

    @property
    def decaying(self):
        self.k *= 0.9
        for kept in self.kept:
            kept.detach().add_(0.25)
        return self.k

    def gate(self, g, u):
        return self.silu(g) * u

    def forward(self, x, y, *, extra=None):
        a, b, c, d = self.fc(x), self.up(y), x * 1, y
"""

ACTIVATIONS = [
    *(
        f"self.{name}({{}})"
        for name in ("relu", "relu_", "silu", "silu_", "leaky", "gelu", "quick")
    ),
    *("F.relu({})", "F.relu({}, inplace=True)", "torch.sigmoid({})", "({}).tanh()", "swish({})"),
    *("F.hardtanh({}, -0.5, self.k)", "F.gelu({}, approximate='tanh')"),
]
# {e} is an expression, {f} an activation of one, and {v} a variable. No sum is compared with 0,
# since that of a norm's result is 0 but for rounding.
EXPRESSIONS = [
    *("{f}", "{f}", "{f}", "({e} + {e})", "({e} * {e})", "({e} - {v})", "({f} * {e})"),
    *("({f} * self.up({v}))", "({f} * self.meddler({v}))", "self.gate({e}, {e})", "(-{e})"),
    *("({e} * self.k)", "({e} * self.decaying)", "({e} / 3)", "({e} + self.bias)"),
    *("({e} * self.bias)", "({e} * (1 + {v}[:1]))", "({e} * {v}[:, :1].sigmoid())"),
    *("self.fc({e})", "self.fc({e})", "self.scale({e})", "self.mlp({e})", "self.same({e})"),
    *("self.idle({e})", "self.drop({e})", "F.linear({e}, self.fc.weight)", "{e}.to({v}.dtype)"),
    *("{e}.clamp(-1, self.k)", "torch.where({v} > 0, {e}, {e})", "swish({e}, beta=self.k)"),
    *("({e} if self.flag else {e})", "({e} if {v}.sum() > 0.01 else {e})", "unless_flat({e}, {v})"),
    *("scale_in_place({e}, 0.5)", "{e}.add_({v})", "{e}.view_as({v})", "{e}.detach()"),
    *("{e}.t().contiguous().t()", "sum([{e} * 2 + z for z in ({v}, {v})])", "{e}.sin()"),
    *("self.relu(self.conv({e}))", "self.quick(self.conv({e}))", "(lambda: {v})()"),
    *("({f} * ({v} @ self.fc.weight.T))", "({f} * torch.cat([{v}]))", "({f} * self.drop({v}))"),
    *("self.bn({e})", "self.gn({e})", "self.shortcut({v})", "({e} + self.bn.running_mean)"),
    *("({e} * self.shortcut[0].running_var)", "self.silu(self.bn({e}))"),
    *("{e}.type_as({v})", "({f} * scale_in_place({v}, 0.5))", "({f} * {v}.mul_(0.5))"),
]
FAILURES = ["({e} + {v}[:, :3])", "({e} * extra)", "self.fc({e}[:, :3])", "{e}[0].add_({v})"]
# {t} is a variable that stays the same within the statement.
STATEMENTS = [
    *["{v} = {e}"] * 6,
    *("{t} = {t} * {e}\n{t} = {t} + {e}", "{t} = self.fc({v})\n{t} += {e}\n{t} = {act}"),
    *("{t} += {e}\n{t} = {act}", "{t} = {t} + {v}\n{t} = {act}", "{t}.add_({v})\n{v} = {act}"),
    *(
        "{t} = self.fc({v})\n{t} = {act}\n{v} = {t} * self.up({v})",
        "{t} = {act}\n{v} = self.fc({t})",
    ),
    "{t} = self.bn({e})\nz = self.shortcut({v})\n{t} += z\n{t} = {act}",
    *("{t} = self.bn({v})\n{t} = {t} + {e}\n{t} = {act}", "{t} = self.gn({v})\n{v} = {act}"),
    *("{v} *= {e}", "{v} -= {e}", "{v} = {v}", "{v} = {v}[:]", "{v}, {v} = {e}, {e}", "{f}"),
    "{t}, {v} = self.wide({e}).chunk(2, -1)\n{t} = {act} * {v}",
    "g, u = self.wide({e}).split(16, dim=-1)\n{v} = self.silu(g) * u",
    "g, u = self.wide({e}).chunk(2, -1)\n{v} = g * F.gelu(u)",
    "w = self.wide({e})\ng, u = w[..., ::2], w[..., 1::2]\n{v} = (u + 1) * swish(g, 1.702)",
    *("self.kept.append({v})", "self.log.append({v}.detach().clone())", "self.k *= 0.9"),
    *("self.flag = not self.flag", "{v}.detach().mul_(0.5)", "assert {v}.shape == {v}.shape"),
    "if {t}.requires_grad:\n    {t}.register_hook(lambda grad: grad * 2)",
    *("z: int = {f}\n{v} = z * self.up({v})", "z, w = {f}, self.up({v})\n{v} = z * w"),
    "z = {v} if self.flag else {v}\n{v} = z.flip(0) * {e}",
    "z = {f}\nassert {v}.sum() > -1e3, self.k\n{v} = z * {v}",
    "z = {f}\nmode = torch.set_grad_enabled(False)\nz.sum()\nmode.__exit__(0, 0, 0)\n{v} = z * {v}",
    "if {v}.mean() > 0.3:\n    return {e}, {v}",
]
BLOCKS = [
    *("if self.flag:\n{b}", "if {v}.sum() > 0.01:\n{b}\nelse:\n{b}", "if self.training:\n{b}"),
    *("if extra is not None:\n{b}", "for _ in range(2):\n{b}", "with torch.no_grad():\n{b}"),
    "for layer in (self.scale, self.gelu, self.fc):\n    {t} = layer({t})",
    "for i in range(3):\n{b}\n    if i == 1:\n        break\n{b}",
    "for i in (0, 1):\n{b}\n    if i == 0:\n        continue\n{b}",
    "n = 0\nwhile n < 2:\n    n += 1\n{b}",
    "try:\n{b}\n    {v} = {x}\n{b}\nexcept (RuntimeError, TypeError):\n{b}",
    "try:\n{b}\nfinally:\n    self.log.append({v}.detach().clone())",
    "with contextlib.suppress(RuntimeError, TypeError):\n{b}\n    {v} = {x} * 2 + {v}\n{b}",
]


class _Blanks:
    """Fills each blank of a template anew."""

    def __init__(self, rng, depth, nesting):
        self.rng, self.depth, self.nesting, self.target = rng, depth, nesting, rng.choice(VARIABLES)

    def fill(self, templates, depth, nesting=0):
        return self.rng.choice(templates).format_map(_Blanks(self.rng, depth, nesting))

    def statement(self):
        kind = self.rng.random()
        if kind < 0.01:
            return self.fill(["{v} = {x} + {e}", "raise ValueError(self.k)"], 2)
        is_block = kind < 0.25 and self.nesting > 0
        return self.fill(BLOCKS if is_block else STATEMENTS, 2, self.nesting - 1)

    def __getitem__(self, blank):
        rng = self.rng
        if blank == "v" or (blank == "e" and (self.depth <= 0 or rng.random() < 0.3)):
            return rng.choice(VARIABLES)
        if blank == "b":
            lines = "\n".join(self.statement() for _ in range(rng.randint(1, 2)))
            return textwrap.indent(lines, "    ")
        if blank in ("f", "act"):
            return rng.choice(ACTIVATIONS).format(self["e"] if blank == "f" else self.target)
        templates = {"e": EXPRESSIONS, "x": FAILURES}.get(blank)
        return self.fill(templates, self.depth - 1) if templates else self.target


def draw_class(seed, rows):
    """The class, and the text of its forward."""
    blanks = _Blanks(random.Random(seed), 2, 2)
    lines = [blanks.statement() for _ in range(blanks.rng.randint(1, 6))]
    body = "\n".join([*lines, blanks.fill(["return {e}, {v}", "return {e}, x"], 2)])
    text, file = PRELUDE + textwrap.indent(body, " " * 8) + "\n", f"<forward {seed}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names = {"torch": torch, "nn": nn, "F": F, "contextlib": contextlib, "ROWS": rows}
    names["__name__"] = "generated"
    exec(compile(text, file, "exec"), names)
    return names["Model"], body
