"""COCO mean average precision, computed by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm import tqdm

from boxwright.datasets import Sample
from boxwright.errors import InputError, OnError
from boxwright.runtime import Detections, Detector

SCORE_THRESHOLD, IOU_THRESHOLD, MOST_BOXES = 0.001, 0.45, 100
CONFIDENT, FEWEST_CONFIDENT = 0.25, 3


@dataclass(frozen=True)
class Scores:
    """Precision for the classes that have boxes to find."""

    images: int
    classes: tuple[str, ...]
    precision: NDArray[np.float64]  # [IoU 0.5 to 0.95, recall 0 to 1, class], 10 x 101 x classes

    @property
    def map50(self) -> float:
        return float(self.precision[0].mean())

    @property
    def map(self) -> float:
        return float(self.precision.mean())

    def to_record(self) -> dict[str, Any]:
        per_class = {
            name: {"map50": float(self.precision[0, :, index].mean()), "map": float(self.precision[..., index].mean())}
            for index, name in enumerate(self.classes)
        }
        return {"map50": self.map50, "map": self.map, "images": self.images, "classes": per_class}

    def __str__(self) -> str:
        rows = [*self.to_record()["classes"].items(), (f"mean, {self.images} images", self.to_record())]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {row['map50']:7.4f}  {row['map']:12.4f}" for name, row in rows]
        return "\n".join([f"{'class':{width}}  mAP@0.5  mAP@[.5:.95]", *lines])


def detect_samples(
    detector: Detector, samples: Sequence[Sample], on_error: OnError | None
) -> tuple[list[Sample], list[Detections]]:
    """Those of `samples` whose images can be read, and what `detector` finds in each."""
    results = detector.stream([sample.path for sample in samples], on_error=on_error)
    shown = tqdm(results, total=len(samples), unit=" images", leave=False, delay=1, disable=None)
    found = {result.source: result.detections for result in shown}
    readable = [sample for sample in samples if Path(sample.path) in found]
    return readable, [found[Path(sample.path)] for sample in readable]


def score(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: Sequence[str],
    label_map: NDArray[np.int64] | None = None,
) -> Scores:
    """Score each image's best 100 detections. `label_map` turns the detections' labels into the samples'."""
    truths: list[dict[str, Any]] = []
    guesses: list[dict[str, Any]] = []
    for image, (sample, detections) in enumerate(zip(samples, found, strict=True)):
        truths += _annotations(image, sample.boxes, sample.labels, "iscrowd", sample.ignored)
        labels = detections.labels if label_map is None else label_map[detections.labels]
        guesses += _annotations(image, detections.boxes, labels, "score", detections.scores)[:MOST_BOXES]
    present = sorted({truth["category_id"] for truth in truths if not truth["iscrowd"]})
    if not present:
        raise InputError(f"None of the {len(samples)} images to be scored has a labelled box, so mAP is undefined.")
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_index(truths, len(samples), present), _index(guesses, len(samples), present), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, np.inf]], [MOST_BOXES]
        evaluation.evaluate()
        evaluation.accumulate()
    return Scores(len(samples), tuple(classes[label] for label in present), evaluation.eval["precision"][..., 0, 0])


def _annotations(image: int, boxes: Any, labels: Any, key: str, values: Any) -> list[dict[str, Any]]:
    return [
        {"image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, key: value}
        for (x1, y1, x2, y2), label, value in zip(boxes.tolist(), labels.tolist(), values.tolist(), strict=True)
    ]


def _index(annotations: list[dict[str, Any]], images: int, labels: list[int]) -> COCO:
    for number, annotation in enumerate(annotations, 1):  # pycocotools takes an id of 0 to mean no match.
        annotation["id"] = number
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in labels],
        "annotations": annotations,
    }
    index.createIndex()
    return index


def agreement(first: Sequence[Detections], second: Sequence[Detections]) -> float:
    """How alike two models' boxes for the same images are, from 0 to 1, with no labels.

    Each confident box of either model is matched to the other's most alike box of that class, by their IoU times the
    ratio of their scores, and those are averaged. An image's best few boxes count as confident whatever their scores.
    """
    likeness: list[float] = []
    for ours, theirs in (*zip(first, second, strict=True), *zip(second, first, strict=True)):
        ours = ours[: max(int((ours.scores > CONFIDENT).sum()), FEWEST_CONFIDENT)]
        alike = np.zeros((len(ours), len(theirs)))
        if alike.size:
            sized = (
                np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2] + 1e-3])
                for found in (ours, theirs)
            )
            alike = mask.iou(*sized, [False] * len(theirs)) * (ours.labels[:, None] == theirs.labels)
            alike *= np.minimum.outer(ours.scores, theirs.scores) / np.maximum.outer(ours.scores, theirs.scores)
        likeness += alike.max(1, initial=0).tolist()
    return float(np.mean(likeness)) if likeness else 1.0
