"""The `boxwright` command. Results go to standard output, and everything else to standard error."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from boxwright.cli.arguments import build_parser
from boxwright.errors import BoxwrightError

FAILED, INTERRUPTED = 2, 130  # Status 1 is left for a parity mismatch.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    logger, handler = logging.getLogger("boxwright"), logging.StreamHandler()
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        # Each command imports only what it needs.
        return int(import_module(f"boxwright.cli.{arguments.command}").run(arguments))
    except BoxwrightError as error:
        print(f"boxwright: {error}", file=sys.stderr)
    except OSError as error:
        print(f"boxwright: {error.filename or 'A file'} cannot be used: {error.strerror or error}.", file=sys.stderr)
    except KeyboardInterrupt:
        print("boxwright: Interrupted.", file=sys.stderr)
        return INTERRUPTED
    finally:
        logger.removeHandler(handler)
    return FAILED
