"""An executor would refuse work once the main thread has ended, even while others train."""

import contextlib
import threading
from collections.abc import Callable, Iterator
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
