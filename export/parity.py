"""Comparing two models on the same images, stage by stage: the input, each head, and the final boxes."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxwright import metrics
from boxwright.errors import InputError, OnError, needs_extra
from boxwright.export.close_calls import Evidence, Slack, describe, find_fault, pair_up
from boxwright.export.images import Data, images_of
from boxwright.export.parity_report import ParityReport, Stage
from boxwright.files import StrPath
from boxwright.plugins import detection_output
from boxwright.runtime import Detections, ModelCard
from boxwright.runtime.backends import Backend, Device, LoadOptions, open_backend
from boxwright.runtime.detections import unpad
from boxwright.runtime.images import Pixels, decode_each
from boxwright.runtime.onnx_file import is_foreign
from boxwright.runtime.preprocess import preprocess

SCORE_THRESHOLD, IOU_THRESHOLD = 0.05, 0.45
INPUT_TOLERANCE = 1e-6
# The pixels are those of an image up to 640 a side, and grow with a larger one.
BOX_SLACK, USUAL_SIDE = Slack(pixels=0.01, score=1e-4, iou=1e-3), 640


class Tolerance(NamedTuple):
    heads: float  # see `Stage.measure`: for each value in FP32, and overall below that
    agreement: float  # the least, below FP32, for a model that shows no heads


TOLERANCES = {"fp32": Tolerance(1e-4, 1), "fp16": Tolerance(0.01, 0.9), "int8": Tolerance(0.15, 0.7)}


def check_parity(
    reference: Any,
    model: StrPath,
    data: Data,
    *,
    split: str | None = None,
    score_threshold: float = SCORE_THRESHOLD,
    iou_threshold: float = IOU_THRESHOLD,
    weights: StrPath | None = None,
    device: Device = "auto",
    on_error: OnError | None = None,
) -> ParityReport:
    """Compare `model` with `reference`. Each is a checkpoint, a Darknet cfg, an ONNX file or an engine.

    A checkpoint or cfg takes the input size and the top-k, eta and exemption settings that the other model was
    exported with, as those are choices made at export.

    Args:
        reference: the model that is taken to be right. It may also be anything else that `export_onnx` takes.
        model: the model under test.
        data: a data set, a folder of images, an image, or any number of paths, PIL images or arrays.
        split: of a data set. By default the first that there is of `val`, `test` and all images.
        score_threshold: for both models.
        iou_threshold: for both models.
        weights: those of a Darknet cfg, if they are not beside it.
        device: as for `Detector`.
        on_error: gets the error of an unreadable image, which is then left out. By default it is raised.
    """
    images = images_of(data, split, on_error=on_error).sources
    second = _open(model, weights, device, None)
    first = _open(reference, weights, device, second.card)
    second.adopt_export_choices(first.card)
    first.adopt_export_choices(second.card)
    comparison = _Comparison(first, second, (score_threshold, iou_threshold))
    for _, name, pixels in decode_each(images, on_error):
        comparison.add(pixels, name)
    return comparison.finish()


def assert_parity(reference: Any, model: StrPath, data: Data, **options: Any) -> ParityReport:
    """`check_parity` for a test: on a mismatch, it raises an `AssertionError` that holds the report."""
    __tracebackhide__ = True
    report = check_parity(reference, model, data, **options)
    if not report:
        raise AssertionError(f"{model} does not match its reference.\n{report}")
    return report


def _open(model: Any, weights: StrPath | None, device: Device, exported: ModelCard | None) -> Backend:
    """`exported` is the card of what `model` became, which settles what a foreign file leaves open."""
    with needs_extra("train", "This reference"):
        if not isinstance(model, str | os.PathLike):
            from boxwright.training.backend import of_module

            return of_module(model)
        if exported and Path(model).suffix.lower() == ".onnx" and is_foreign(model):
            from boxwright.export.foreign import ForeignModel

            foreign = ForeignModel(
                model, exported.size, "yolov5" if exported.operator.scoring == "product" else "yolov8"
            )
            logging.getLogger("boxwright").info("%s runs on %s.", model, foreign.description)
            return foreign
    return open_backend(model, LoadOptions(device, weights=weights if Path(model).suffix.lower() == ".cfg" else None))


class _Comparison:
    def __init__(self, reference: Backend, model: Backend, thresholds: tuple[float, float]) -> None:
        self._sides, self._thresholds = (reference, model), thresholds
        heads = [Stage(f"head {index}") for index in range(len(reference.card.operator.head_shapes))]
        precision = max((side.card.precision for side in self._sides), key=list(TOLERANCES).index)
        self._report = ParityReport([Stage("input"), *heads, Stage("boxes", compared=True)], precision)
        self._loose: list[tuple[Detections, Detections]] = []  # for models that can only be held to their agreement

    def add(self, image: Pixels, name: str) -> None:
        report, (reference, model) = self._report, self._sides
        feeds = [
            (*preprocess(side.card, [image]), side.card.operator.thresholds(*self._thresholds)) for side in self._sides
        ]
        expected, got = reference.stages(*feeds[0]), model.stages(*feeds[1])
        entry, *heads, final = report.stages
        exact = report.precision == "fp32"
        report.images += 1

        entry.measure(feeds[0][0], feeds[1][0], 0, name)
        if expected.network_input is not None and got.network_input is not None:
            entry.measure(expected.network_input, got.network_input, INPUT_TOLERANCE, name)
        if expected.heads and got.heads:
            if len(expected.heads) != len(got.heads):
                heads[0].fail(f"the reference has {len(expected.heads)} heads and the model {len(got.heads)}")
            for stage, own, other in zip(heads, expected.heads, got.heads, strict=False):
                stage.measure(own, other, TOLERANCES[report.precision].heads, name, overall=not exact)
        if final.problem:
            return

        evidence = [
            Evidence(side.card.operator, shown.heads, side.card.anchor_table, *feed[1:]) if shown.heads else None
            for side, shown, feed in zip(self._sides, (expected, got), feeds, strict=True)
        ]
        (wanted,), (found,) = unpad(expected.outputs), unpad(got.outputs)
        if not exact:
            # Low precision moves boxes by far more than a wrong anchor may. So the boxes are held, as tightly as in
            # FP32, to what the reference's operator makes of the model's own heads.
            spec = reference.card.operator
            if not got.heads or tuple(head.shape[1:] for head in got.heads) != spec.head_shapes:
                return self._loose.append((wanted, found))
            evidence[0] = inputs = Evidence(spec, got.heads, reference.card.anchor_table, *feeds[0][1:])
            (wanted,) = unpad(detection_output(*inputs))
        slack = replace(BOX_SLACK, pixels=BOX_SLACK.pixels * max(max(image.shape) / USUAL_SIDE, 1))
        self._compare_boxes(wanted, found, evidence, slack, name)

    def _compare_boxes(
        self, wanted: Detections, found: Detections, evidence: list[Evidence | None], slack: Slack, name: str
    ) -> None:
        report, final = self._report, self._report.stages[-1]
        pairs = pair_up(wanted, found, slack)
        same, twins = found[pairs >= 0], wanted[pairs[pairs >= 0]]
        report.boxes += len(same)
        final.largest_difference = float(np.abs(same.boxes - twins.boxes).max(initial=final.largest_difference))
        gaps = np.abs(same.scores - twins.scores)
        report.largest_score_difference = float(gaps.max(initial=report.largest_score_difference))

        odd = [f"only the model has {describe(found, row)}" for row in np.flatnonzero(pairs < 0).tolist()]
        odd += [f"only the reference has {describe(wanted, row)}" for row in np.setdiff1d(range(len(wanted)), pairs)]
        if not odd:
            return
        if evidence[0]:
            fault = find_fault(evidence[0], found, slack)
        else:  # Hold the reference to the model's heads instead, if there are those.
            fault = odd[0] if not evidence[1] or find_fault(evidence[1], wanted, slack) else None
        if fault:
            final.fail(f"on {name}, {fault}")
        else:
            report.close_calls += [f"on {name}, {box}" for box in odd]

    def finish(self) -> ParityReport:
        report = self._report
        if not report.images:
            raise InputError("Parity needs at least one image.")
        if self._loose:
            agreement, least = (
                metrics.agreement(*zip(*self._loose, strict=True)),
                TOLERANCES[report.precision].agreement,
            )
            report.boxes += sum(min(map(len, pair)) for pair in self._loose)
            report.agreement = agreement
            if agreement < least:
                report.stages[-1].fail(f"agreement is {agreement:.3f}, below {least}")
        return report
