"""Errors that a user can mend. The command line prints each as one sentence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class BoxwrightError(Exception):
    """The base of every error that Boxwright raises on purpose."""


class InputError(BoxwrightError, ValueError):
    """A file or an argument is missing, damaged or out of range."""


class UnavailableError(BoxwrightError, RuntimeError):
    """This machine lacks a package or a device that the job needs."""


class GpuError(BoxwrightError, RuntimeError):
    """The CUDA driver or TensorRT reported a failure."""


def expect(holds: object, name: str, expected: str, got: object) -> None:
    """Refuse the argument `name` unless `holds`, saying what was expected and what came."""
    if not holds:
        raise InputError(f"{name}: expected {expected}, got {got}.")


OnError = Callable[[InputError], None]  # hears of an unreadable file, which the job then goes on without


@contextmanager
def skipping(on_error: OnError | None) -> Iterator[None]:
    """Bad input ends only the block, and goes to `on_error`. Without one, it is raised."""
    try:
        yield
    except InputError as error:
        if on_error is None:
            raise
        on_error(error)


@contextmanager
def needs_extra(extra: str, job: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"{job} needs the package {error.name}: run `pip install '.[{extra}]'` in the Boxwright checkout."
        ) from error
    except ImportError as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UnavailableError(f"{job} needs a package that fails to load ({reason}): upgrade it.") from error
