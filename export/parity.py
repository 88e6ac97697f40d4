"""Comparing two models on the same images, stage by stage: the input, each head, and the final boxes."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.datasets import read_dataset
from boxwright.datasets.discover import NoLabelsError
from boxwright.errors import InputError
from boxwright.export.close_calls import Evidence, Slack, describe, find_fault, pair_up
from boxwright.files import StrPath
from boxwright.runtime.backends import Backend, Device, LoadOptions, Stages, open_backend
from boxwright.runtime.detections import unpad
from boxwright.runtime.images import ImageSource, find_images, is_image_name, to_pixels
from boxwright.runtime.preprocess import preprocess

SCORE_THRESHOLD, IOU_THRESHOLD = 0.05, 0.45
# A tensor's values may differ by this times (1 + their size).
INPUT_TOLERANCE, HEAD_TOLERANCE = 1e-6, 1e-4
# The pixels are those of an image up to 640 a side, and grow with a larger one.
BOX_SLACK, USUAL_SIDE = Slack(pixels=0.01, score=1e-4, iou=1e-3), 640


@dataclass
class Stage:
    """One stage's result over all images."""

    name: str
    compared: bool = False  # A portable engine shows no heads.
    largest_difference: float = 0.0
    problem: str | None = None  # the first mismatch

    def fail(self, problem: str) -> None:
        self.compared, self.problem = True, self.problem or problem

    def measure(self, expected: Any, got: Any, tolerance: float, image: str) -> None:
        if expected.shape != got.shape:
            return self.fail(f"the reference has shape {list(expected.shape[1:])} and the model {list(got.shape[1:])}")
        expected = expected.astype(np.float32)
        difference = np.nan_to_num(np.abs(got - expected), nan=float(np.finfo(np.float32).max))
        self.compared, self.largest_difference = True, max(self.largest_difference, float(difference.max()))
        if not (difference <= tolerance * (1 + np.abs(expected))).all():
            self.fail(f"values differ by up to {difference.max():.3g} on {image}")


@dataclass
class ParityReport:
    """It is true when the models agree."""

    stages: list[Stage]
    images: int = 0
    boxes: int = 0  # that both models found
    largest_score_difference: float = 0.0
    close_calls: list[str] = field(default_factory=list)  # boxes of only one model, which a threshold or a tie explains

    @property
    def first_mismatch(self) -> str | None:
        """`input`, `head 0` and so on, `boxes`, or None."""
        return next((stage.name for stage in self.stages if stage.problem), None)

    @property
    def passed(self) -> bool:
        return self.first_mismatch is None

    def __bool__(self) -> bool:
        return self.passed

    def to_record(self) -> dict[str, Any]:
        return {"passed": self.passed, "first_mismatch": self.first_mismatch, **asdict(self)}

    def __str__(self) -> str:
        lines = []
        for stage in self.stages:
            result = f"same, within {stage.largest_difference:.2g}" if stage.compared else "not shown by both models"
            lines.append(f"{stage.name:8} {f'DIFFERS: {stage.problem}' if stage.problem else result}")
        if not self.passed:
            return "\n".join([*lines, f"Parity failed: the first stage that differs is {self.first_mismatch}."])
        lines += [f"close call: {call}" for call in self.close_calls]
        scores = f", with scores within {self.largest_score_difference:.2g}" if self.boxes else ""
        return "\n".join([*lines, f"Parity passed on {self.images} images and {self.boxes} boxes{scores}."])


def check_parity(
    reference: StrPath,
    model: StrPath,
    data: StrPath | Iterable[ImageSource],
    *,
    split: str | None = None,
    score_threshold: float = SCORE_THRESHOLD,
    iou_threshold: float = IOU_THRESHOLD,
    weights: StrPath | None = None,
    device: Device = "auto",
) -> ParityReport:
    """Compare `model` with `reference`. Each is a checkpoint, a Darknet cfg, an ONNX file or an engine.

    A checkpoint or cfg takes the input size and the top-k, eta and exemption settings that the other model was
    exported with, as those are choices made at export.

    Args:
        reference: the model that is taken to be right.
        model: the model under test.
        data: a data set, a folder of images, an image, or any number of paths, PIL images or arrays.
        split: of a data set. By default the first that there is of `val`, `test` and all images.
        score_threshold: for both models.
        iou_threshold: for both models.
        weights: those of a Darknet cfg, if they are not beside it.
        device: as for `Detector`.
    """
    images = images_of(data, split)
    first, second = (
        open_backend(path, LoadOptions(device, weights=weights if Path(path).suffix.lower() == ".cfg" else None))
        for path in (reference, model)
    )
    second.adopt_export_choices(first.card)
    first.adopt_export_choices(second.card)
    heads = [Stage(f"head {index}") for index in range(len(first.card.operator.head_shapes))]
    report = ParityReport([Stage("input"), *heads, Stage("boxes")])
    for name, image in images:
        _compare(report, first, second, to_pixels(image), name, (score_threshold, iou_threshold))
        report.images += 1
    if not report.images:
        raise InputError("Parity needs at least one image.")
    return report


def assert_parity(
    reference: StrPath, model: StrPath, data: StrPath | Iterable[ImageSource], **options: Any
) -> ParityReport:
    """`check_parity` for a test: on a mismatch, it raises an `AssertionError` that holds the report."""
    __tracebackhide__ = True
    report = check_parity(reference, model, data, **options)
    if not report:
        raise AssertionError(f"{model} does not match {reference}.\n{report}")
    return report


def images_of(data: StrPath | Iterable[ImageSource], split: str | None = None) -> Iterator[tuple[str, ImageSource]]:
    """Each image of `data`, with a name for messages."""
    if isinstance(data, str | os.PathLike):
        try:
            data = [data] if is_image_name(Path(data).name) else [s.path for s in read_dataset(data).split(split)[1]]
        except NoLabelsError:
            if split is not None:
                raise
            data = find_images(str(data))
    named = enumerate(data)
    return ((str(image) if isinstance(image, str | os.PathLike) else f"image {index}", image) for index, image in named)


def _compare(
    report: ParityReport, first: Backend, second: Backend, image: Any, name: str, thresholds: tuple[float, float]
) -> None:
    entry, *heads, final = report.stages
    feeds = [(*preprocess(side.card, [image]), side.card.operator.thresholds(*thresholds)) for side in (first, second)]
    expected, got = first.stages(*feeds[0]), second.stages(*feeds[1])

    entry.measure(feeds[0][0], feeds[1][0], 0, name)
    if expected.network_input is not None and got.network_input is not None:
        entry.measure(expected.network_input, got.network_input, INPUT_TOLERANCE, name)
    if expected.heads is not None and got.heads is not None:
        if len(expected.heads) != len(got.heads):
            heads[0].fail(f"the reference has {len(expected.heads)} heads and the model {len(got.heads)}")
        for stage, own, other in zip(heads, expected.heads, got.heads, strict=False):
            stage.measure(own, other, HEAD_TOLERANCE, name)

    final.compared = True
    if not final.problem:
        witness, judged = (0, got) if expected.heads is not None else (1, expected)
        card, shown = (first, second)[witness].card, (expected, got)[witness].heads
        evidence = shown and Evidence(card.operator, shown, card.anchor_table, *feeds[witness][1:])
        _compare_boxes(report, expected, got, name, max(image.shape) / USUAL_SIDE, evidence or None, judged)


def _compare_boxes(
    report: ParityReport,
    expected: Stages,
    got: Stages,
    name: str,
    scale: float,
    evidence: Evidence | None,
    judged: Stages,
) -> None:
    """`judged` is the side that is held to the other's `evidence`, should their boxes not be the same."""
    final, slack = report.stages[-1], Slack(BOX_SLACK.pixels * max(scale, 1), BOX_SLACK.score, BOX_SLACK.iou)
    (wanted,), (found,) = unpad(expected.outputs), unpad(got.outputs)
    pairs = pair_up(wanted, found, slack)
    same, twins = found[pairs >= 0], wanted[pairs[pairs >= 0]]
    report.boxes += len(same)
    final.largest_difference = float(np.abs(same.boxes - twins.boxes).max(initial=final.largest_difference))
    report.largest_score_difference = float(
        np.abs(same.scores - twins.scores).max(initial=report.largest_score_difference)
    )

    odd = [f"only the model has {describe(found, row)}" for row in np.flatnonzero(pairs < 0).tolist()]
    odd += [f"only the reference has {describe(wanted, row)}" for row in np.setdiff1d(np.arange(len(wanted)), pairs)]
    if not odd:
        return
    if evidence is None:
        return final.fail(f"on {name}, {odd[0]}")
    if fault := find_fault(evidence, unpad(judged.outputs)[0], slack):
        return final.fail(f"on {name}, {fault if judged is got else odd[0]}")
    report.close_calls += [f"on {name}, {box}" for box in odd]
