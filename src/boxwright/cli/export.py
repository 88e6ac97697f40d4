"""`boxwright export`."""

from argparse import Namespace
from pathlib import Path

from boxwright.cli.arguments import given
from boxwright.export import export_onnx


def run(arguments: Namespace) -> int:
    options = given(arguments, *(vars(arguments).keys() - {"command", "model", "output"}))
    output = arguments.output or f"{Path(arguments.model).stem}.boxwright.onnx"
    card = export_onnx(arguments.model, output, **options)
    print(
        f"Wrote {output}: {len(card.classes)} classes, {card.size[0]}x{card.size[1]}, {card.resize}, {card.precision}."
    )
    return 0
