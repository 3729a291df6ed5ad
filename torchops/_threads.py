"""Runs tracing and compiling on plain threads, and lets threads share a compilation.

ThreadPoolExecutor is not used, because it refuses new work once the main thread has ended.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def in_new_thread(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Leaving waits for the thread itself: one that frees a tensor as Python exits aborts it."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield future
    finally:
        thread.join()


def once(function: Callable[..., T]) -> Callable[..., T]:
    """As functools.cache, but threads that make one call together share its outcome.

    An error is not remembered for later calls.
    """
    outcomes: dict[Hashable, Future[T]] = {}

    def forget_unfinished() -> None:
        """The threads that would finish them do not exist in a forked child."""
        for args in [args for args, outcome in outcomes.items() if not outcome.done()]:
            del outcomes[args]

    os.register_at_fork(after_in_child=forget_unfinished)

    @functools.wraps(function)
    def call(*args: Hashable) -> T:
        own: Future[T] = Future()
        while (outcome := outcomes.setdefault(args, own)) is not own:
            if isinstance(outcome.exception(), Exception | None):  # and not, say, a Ctrl-C
                return outcome.result()
        try:
            own.set_result(function(*args))
        except BaseException as error:
            del outcomes[args]
            own.set_exception(error)
        return own.result()

    return call
