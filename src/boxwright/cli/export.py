"""`boxwright export`."""

from argparse import Namespace

from boxwright.cli.arguments import given
from boxwright.export import export_onnx


def run(arguments: Namespace) -> int:
    options = given(arguments, "weights", "names", "size", "nms_top_k", "keep_top_k", "nms_eta", "exempt_last_level")
    card = export_onnx(arguments.model, arguments.output, **options)
    print(f"Wrote {arguments.output}: {len(card.classes)} classes, {card.size[0]}x{card.size[1]}, {card.resize}.")
    return 0
