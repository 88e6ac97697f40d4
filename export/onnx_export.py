"""`boxwright export`: from a trained model to an ONNX file."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from boxwright import metrics
from boxwright.errors import InputError, expect, needs_extra
from boxwright.export.images import Data, images_of
from boxwright.files import StrPath, write_atomically
from boxwright.runtime import Detections, ModelCard
from boxwright.runtime.card import Precision
from boxwright.runtime.images import to_pixels

logger = logging.getLogger("boxwright")

MAX_ROWS = 100_000  # of the fixed-shape output, for each image
MOST_CALIBRATION_IMAGES = 256


def export_onnx(
    model: Any,
    output: StrPath,
    *,
    weights: StrPath | None = None,
    names: StrPath | None = None,
    size: int | tuple[int, int] | None = None,
    precision: Precision = "fp32",
    calibration: Data | None = None,
    max_map_loss: float | None = None,
    min_agreement: float | None = None,
    nms_top_k: int | None = None,
    keep_top_k: int | None = None,
    nms_eta: float | None = None,
    exempt_last_level: bool | None = None,
    classes: Iterable[str | int] | None = None,
    agnostic_nms: bool = False,
    layout: str | None = None,
    anchor_sizes: Sequence[Sequence[float]] | None = None,
    aspect_ratios: Sequence[float] | None = None,
) -> ModelCard:
    """Write `model` to `output` with the detection-output node, and return its card.

    `model` is a checkpoint, a Darknet cfg, a RetinaNet state dict or another detector's ONNX file; or a torchvision
    `RetinaNet`, or what `wrap_module` returns. The options are those of `boxwright export`, in docs/export.md.
    None keeps the model's own setting.
    """
    expect(Path(output).suffix.lower() == ".onnx", "output", "a name that ends in .onnx", output)
    expect(precision != "int8" or calibration is not None, "calibration", "images to calibrate INT8 on", "none")
    is_file = isinstance(model, str | os.PathLike)
    if is_file and Path(model).resolve() == Path(output).resolve():
        raise InputError(f"The output would replace {model} itself: choose another name.")
    sides = (size, size) if isinstance(size, int) else size
    with needs_extra("train", "Exporting"):
        from boxwright.export.surgery import complete

        if is_file and Path(model).suffix.lower() == ".onnx":
            from boxwright.export.foreign import ForeignModel

            foreign = ForeignModel(model, sides, layout, names)  # type: ignore[arg-type]
            card, make_network = foreign.card, foreign.network
        else:
            from boxwright.export.trace import trace
            from boxwright.training import load_model

            loaded = load_model(model, weights, anchor_sizes=anchor_sizes, aspect_ratios=aspect_ratios)
            loaded = loaded.resized(sides) if sides else loaded
            card, make_network = loaded.card, lambda: trace(loaded.network, loaded.card.size)

    changes = {
        "nms_top_k": nms_top_k,
        "keep_top_k": keep_top_k,
        "nms_eta": nms_eta,
        "exempt_last_level": exempt_last_level,
    }
    card = card.with_operator(**{name: value for name, value in changes.items() if value is not None})
    card = replace(card.customised(names, classes, agnostic_nms), precision=precision)
    if card.operator.rows > MAX_ROWS:
        raise InputError(
            f"The output would need {card.operator.rows:,} rows an image, and the limit is {MAX_ROWS:,}: "
            "lower --keep-top-k or --nms-top-k."
        )
    network = make_network()
    if precision != "fp32":
        network = _lower(network, card, calibration, {"map_loss": max_map_loss, "agreement": min_agreement})
    write_atomically({Path(output): complete(network, card).SerializeToString()})
    return card


def _lower(network: onnx.ModelProto, card: ModelCard, data: Data | None, limits: dict[str, Any]) -> onnx.ModelProto:
    from boxwright.export.precision.search import BUDGETS, Search

    budget = BUDGETS[card.precision]._replace(**{name: value for name, value in limits.items() if value is not None})
    expect(0 <= budget.map_loss <= 1, "max_map_loss", "a number from 0 to 1", budget.map_loss)
    expect(0 < budget.agreement <= 1, "min_agreement", "a number above 0, up to 1", budget.agreement)
    if data is None:
        logger.info("Measuring FP16 on generated images: give --calibration to measure it on your own.")
    # The training split, so that the others stay fit for scoring the result.
    sources, dataset, samples = images_of(data, preferred="train")
    sources = list(sources)
    expect(sources, "calibration", "at least one image", "none")
    chosen = slice(None, None, -(-len(sources) // MOST_CALIBRATION_IMAGES))
    score = None
    if dataset and samples and any((~sample.ignored).any() for sample in samples[chosen]):
        try:
            label_map = dataset.label_map(card.classes)

            def score(found: Sequence[Detections]) -> float:
                return metrics.score(samples[chosen], found, dataset.classes, label_map).map
        except InputError:
            logger.info("%s has other classes than the model, so its labels are not used.", dataset.source)
    lowered, report = Search(network, card, map(to_pixels, sources[chosen]), score).run(card.precision, budget)
    logger.info("%s", report)
    return lowered
