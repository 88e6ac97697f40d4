"""`boxwright export`."""

from argparse import Namespace
from pathlib import Path

from boxwright.cli.arguments import given
from boxwright.cli.skipped import Skipped
from boxwright.export import export_onnx


def run(arguments: Namespace, skipped: Skipped) -> int:
    options = given(arguments, *(vars(arguments).keys() - {"command", "model", "output"}))
    output = arguments.output or f"{Path(arguments.model).stem}.boxwright.onnx"
    card = export_onnx(arguments.model, output, on_error=skipped, **options)
    print(
        f"Wrote {output}: {len(card.classes)} classes, {card.size[0]}x{card.size[1]}, {card.resize}, {card.precision}."
    )
    return 0
