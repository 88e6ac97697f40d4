"""The quick form of `python -m benchmarks.mutants`: the strongest damage of each kind, on fewer images."""

import pytest

from benchmarks.mutants import DAMAGES, SOUND, Trial
from boxwright.export import export_onnx
from tests.support import shared

PRECISIONS = ("fp32", "fp16", "int8")


@pytest.fixture(scope="module")
def trial():
    return Trial(shared("data/darknet/yolo-fastest-1.1.cfg"), shared("data/coco"), images=8)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_parity_passes_a_real_model_and_fails_each_of_its_mutants(precision, trial, tmp_path):
    export = tmp_path / "model.onnx"
    model, calibration = shared("data/darknet/yolo-fastest-1.1.cfg"), shared("data/exports/cvat/images")
    export_onnx(model, export, precision=precision, calibration=calibration)
    sound = trial.mutate(export, SOUND)
    assert trial.parity(sound) and trial.parity(sound, boxes_only=True)

    missed = []
    for damage in DAMAGES:
        if precision in damage.precisions:
            mutant = trial.mutate(export, damage, damage.strengths[-1])
            if not (trial.parity(mutant).first_mismatch and trial.parity(mutant, boxes_only=True).first_mismatch):
                missed.append(damage.title)
    assert not missed
