"""Keeps torch.compile from reusing its code for a named op whose formula has changed.

Dynamo records a call of `torch.ops.mylib.snake` by that name alone. Its guards would miss a changed
constant, and AOTAutograd's cache on disk would serve the old formula even after an edit.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch


def is_recording() -> bool:
    """Whether Dynamo is running an op on fake tensors, to add it to a graph."""
    utils = sys.modules.get("torch._dynamo.utils")
    return (
        utils is not None
        and utils.get_current_node() is not None
        and not torch.compiler._is_exporting_flag
    )


def _holds_a_formula() -> None:
    """AOTAutograd caches no graph that calls a function it does not know. Inductor still does."""


def depend_on(name: str, unchanged: Callable[[], bool]) -> None:
    """Makes the graph that is being recorded valid only while `unchanged()`."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def guard_formula(builder: Any, guard: Any) -> None:
        reason = [f"the formula of {name} is unchanged"]
        builder.guard_manager.root.add_lambda_guard(lambda _: unchanged(), reason, None)

    install_guard(GlobalStateSource().make_guard(guard_formula))
    InstructionTranslator.current_tx().output.root_tracer.graph.call_function(_holds_a_formula)
