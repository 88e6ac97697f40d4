"""The unreadable files that a command reports and goes on without."""

import logging
import sys

from boxwright.cli.terminal import one_line
from boxwright.errors import InputError


class Skipped:
    """An `on_error` that tells of each file once."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}  # in order

    def __call__(self, error: InputError) -> None:
        from tqdm import tqdm

        # Under torchrun, only the first process logs warnings, and it hears of the others' files.
        if str(error) not in self.messages and logging.getLogger("boxwright").isEnabledFor(logging.WARNING):
            self.messages[str(error)] = None
            tqdm.write(f"boxwright: {one_line(error)}", sys.stderr)
