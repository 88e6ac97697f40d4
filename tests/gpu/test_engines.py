"""Whole engines in every mode, each loaded in a fresh process."""

from importlib.util import find_spec

import onnxruntime
import pytest

from boxwright import Detector
from boxwright.export import assert_parity
from tests.support import assert_same_boxes, python

pytestmark = pytest.mark.gpu

FRESH_PROCESS = """
import sys
from pathlib import Path
import numpy as np
from boxwright import Detector
from boxwright.export import assert_parity

model, engine, folder = sys.argv[1:]
assert assert_parity(model, engine, folder).boxes > 0
detector, images = Detector(engine), sorted(Path(folder).glob("*.jpg"))
for together, image in zip(detector(images), images, strict=True):
    np.testing.assert_allclose(together.boxes, detector(image).boxes, atol=0.01)
assert not {"torch", "triton"} & set(sys.modules)
"""


@pytest.mark.parametrize("mode", ["plugin", "split", "portable"])
def test_an_engine_gives_the_boxes_of_its_onnx_file(mode, exported, shapes, tmp_path):
    if not find_spec("tensorrt") and (mode == "plugin" or not find_spec("tensorrt_rtx")):
        pytest.skip("needs full TensorRT" if mode == "plugin" else "needs TensorRT or TensorRT-RTX")
    engine = tmp_path / "model.engine"
    built = python("-m", "boxwright", "engine", exported, "-o", engine, "--mode", mode, "--data", shapes)
    assert built.returncode == 0 and "Parity passed" in built.stdout, built.stdout + built.stderr
    ran = python("-c", FRESH_PROCESS, exported, engine, shapes / "test")
    assert ran.returncode == 0, ran.stderr


def test_onnx_runtimes_cuda_provider(exported, pictures):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    on_gpu, on_cpu = (Detector(exported, device=device) for device in ("cuda", "cpu"))
    assert "CUDA" in on_gpu.backend
    for found, expected in zip(on_gpu(pictures), on_cpu(pictures), strict=True):
        assert_same_boxes(found, expected)


def test_a_checkpoint_on_the_gpu(checkpoint, exported, shapes):
    assert "GPU" in Detector(checkpoint).backend
    assert assert_parity(checkpoint, exported, shapes).boxes > 0
