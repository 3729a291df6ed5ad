"""Finds which path a run took, in the letters of the table in docs/features.md."""

import re
from pathlib import Path

import torch.nn.functional as F

import torchops
from tests.support.networks import COLUMNS


def documented_paths():
    """Each cell of the table, by its feature and then its column."""
    page = (Path(__file__).parents[2] / "docs/features.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \| ((?:[FRS][^|]*\| ?){4})", page, re.MULTILINE)
    return {
        name.replace("`", ""): dict(zip(COLUMNS, map(str.strip, cells.split("|")), strict=False))
        for name, cells in rows
        if name != "Feature"
    }


class Watcher:
    """Records the launches of the parts of a run that it is given, and the graphs that are traced.

    Only the column of the drop-ins tells S from R. The others may have a drop-in among their ops.
    """

    def __init__(self, column):
        self.tells_stock = column == "drop-in"
        self.parts, self.graphs = [], []

    def run(self, function, *args):
        """Returns `function(*args)`, which is one part. A part must take one path throughout."""
        found = []
        self.parts.append(torchops.explain(lambda: found.append(function(*args))))
        return found[0]

    def traced(self, operations):
        """`operations` is a function that lists those of a graph. Only S needs the list."""
        self.graphs.append(operations() if self.tells_stock else None)

    def _letter(self, launch):
        if launch.kernel != "reference":
            return "F"
        return "S" if self.tells_stock and hasattr(F, launch.op) else "R"

    def _path_of(self, launches, stock):
        forward, backward = (
            {self._letter(each) for each in launches if each.op.endswith(" backward") == which}
            for which in (False, True)
        )
        if self.graphs:  # a trace launches nothing, and neither do the stock ops in it
            forward.add("S" if self.tells_stock and self.graphs == stock.graphs else "R")
        path = " and ".join(sorted(forward)) or "nothing"
        if backward - forward:
            path += f", {' and '.join(sorted(backward))} backward"
        return path

    def path(self, stock=None):
        """The text of a cell. `stock` is the watcher of the same run on the stock model."""
        paths = {self._path_of(launches, stock) for launches in self.parts}
        *others, last = sorted(paths, key=lambda path: "FSR".find(path[0]))
        return f"{', '.join(others)} or {last}" if others else last


class Unwatched:
    """Stands in for a `Watcher`. Under one, a GPU's backward stays on the calling thread."""

    def run(self, function, *args):
        return function(*args)

    def traced(self, operations):
        pass
