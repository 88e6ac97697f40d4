"""`boxwright train`."""

import logging
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from boxwright.cli.arguments import given
from boxwright.cli.data import read_and_note
from boxwright.cli.skipped import Skipped
from boxwright.errors import needs_extra


def run(arguments: Namespace, skipped: Skipped) -> int:
    with needs_extra("train", "Training"):
        from boxwright.training.settings import TrainSettings
        from boxwright.training.trainer import train

    settings = TrainSettings(**given(arguments, *(field.name for field in fields(TrainSettings))))
    options = given(arguments, "device", "resume", "overwrite")
    if scores := train(read_and_note(arguments.data, skipped), arguments.output, settings, on_error=skipped, **options):
        print(scores)
        logging.getLogger("boxwright").info("Wrote %s.", Path(arguments.output, "best.safetensors"))
    return 0
