"""The `boxwright` command. Results go to standard output, and everything else to standard error."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from boxwright.cli.arguments import build_parser
from boxwright.errors import BoxwrightError

FAILED, INTERRUPTED, CLOSED_PIPE = 2, 130, 141  # Status 1 is left for a parity mismatch.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("boxwright"), logging.StreamHandler()
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        # Each command imports only what it needs.
        status = int(import_module(f"boxwright.cli.{arguments.command}").run(arguments))
        sys.stdout.flush()
        return status
    except BoxwrightError as error:
        print(f"boxwright: {error}", file=sys.stderr)
    except BrokenPipeError:  # The reader has what it wanted, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    except OSError as error:
        print(f"boxwright: {error.filename or 'A file'} cannot be used: {error.strerror or error}.", file=sys.stderr)
    except KeyboardInterrupt:
        print("boxwright: Interrupted.", file=sys.stderr)
        return INTERRUPTED
    finally:
        logger.removeHandler(handler)
    return FAILED
