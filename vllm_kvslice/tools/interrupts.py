"""This module makes Ctrl-C, `kill` and a closed terminal stop a command cleanly."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def as_keyboard_interrupt() -> AbstractContextManager[None]:
    """Raise `KeyboardInterrupt` for each stop signal that would end the process at once."""
    return _replacing(signal.SIG_DFL, signal.default_int_handler)


def run_async(work: Callable[[], Awaitable[_Result]]) -> _Result:
    """Run `work` in an event loop. A stop signal cancels it, and then raises `KeyboardInterrupt`.

    Python runs a signal handler between any two instructions, even inside the loop's own code. A
    handler that raises there can lose a task and hang the loop, and one that cancels there, as that
    of `asyncio.run` does, can break a callback. So ours only asks the loop to cancel the work.
    """
    is_interrupted = False
    running: list[asyncio.Future[_Result]] = []

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        for task in running:
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def main() -> _Result:
        running.append(asyncio.ensure_future(work()))
        try:
            if is_interrupted:  # The signal came while the loop was starting.
                running[0].cancel()
            return await running[0]
        finally:
            running.clear()

    try:
        with _replacing(signal.default_int_handler, interrupt):
            return asyncio.run(main())
    finally:
        if is_interrupted:
            raise KeyboardInterrupt from None


@contextmanager
def _replacing(old: Any, new: Any) -> Iterator[None]:
    """Give the handler `new` to each stop signal that has the handler `old`, for this block."""
    # Python lets only the main thread set a signal handler.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _STOP_SIGNALS if is_main and signal.getsignal(number) == old]
    try:
        for number in numbers:
            signal.signal(number, new)
        yield
    finally:
        for number in numbers:
            signal.signal(number, old)
