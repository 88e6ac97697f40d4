"""`boxwright export`: from a trained model to an ONNX file."""

from pathlib import Path

from boxwright.errors import InputError, expect, needs_extra
from boxwright.files import StrPath, write_atomically
from boxwright.runtime import ModelCard

MAX_ROWS = 100_000  # of the fixed-shape output, for each image


def export_onnx(
    model: StrPath,
    output: StrPath,
    *,
    weights: StrPath | None = None,
    names: StrPath | None = None,
    size: int | tuple[int, int] | None = None,
    nms_top_k: int | None = None,
    keep_top_k: int | None = None,
    nms_eta: float | None = None,
    exempt_last_level: bool | None = None,
) -> ModelCard:
    """Write `model`, a checkpoint or a Darknet cfg, to `output`, and return its card. None keeps the model's own."""
    expect(Path(output).suffix.lower() == ".onnx", "output", "a name that ends in .onnx", output)
    with needs_extra("train", "Exporting"):
        from boxwright.export.surgery import complete
        from boxwright.export.trace import trace
        from boxwright.training import load_model

    loaded = load_model(model, weights, names)
    if size is not None:
        loaded = loaded.resized((size, size) if isinstance(size, int) else size)
    changes = {
        "nms_top_k": nms_top_k,
        "keep_top_k": keep_top_k,
        "nms_eta": nms_eta,
        "exempt_last_level": exempt_last_level,
    }
    card = loaded.card.with_operator(**{name: value for name, value in changes.items() if value is not None})
    if card.operator.rows > MAX_ROWS:
        raise InputError(
            f"The output would need {card.operator.rows:,} rows an image, and the limit is {MAX_ROWS:,}: "
            "lower --keep-top-k or --nms-top-k."
        )
    write_atomically({Path(output): complete(trace(loaded.network, card.size), card).SerializeToString()})
    return card
