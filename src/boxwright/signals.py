"""Stopping on request, with no file left half written."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stopped(KeyboardInterrupt):
    """Like Ctrl-C, but for the signal that is its argument."""


def stopping_by_exception() -> AbstractContextManager[None]:
    """Inside the block, a signal that would end the process at once raises `Stopped`, so that clean-up runs."""

    def stop(number: int, frame: object) -> NoReturn:
        raise Stopped(number)

    return _handling({number: stop for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL})


@contextmanager
def postponing_stops() -> Iterator[list[int]]:
    """For code that swallows exceptions. Signals join the list, and their handlers run when the block ends."""
    pending: list[int] = []
    handled = [number for number in STOP_SIGNALS if callable(signal.getsignal(number))]
    with _handling(dict.fromkeys(handled, lambda number, frame: pending.append(number))):
        yield pending
    for number in pending:
        signal.raise_signal(number)


@contextmanager
def _handling(handlers: Mapping[signal.Signals, Callable[[int, Any], None]]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set handlers, or runs them.
            for number, handler in handlers.items():
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
