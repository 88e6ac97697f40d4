"""Whole engines in every mode, each loaded in a fresh process."""

from importlib.util import find_spec
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from boxwright import Detector
from boxwright.export import assert_parity, build_engine, export_onnx
from boxwright.plugins.cuda import driver
from boxwright.runtime.images import to_pixels
from tests.support import assert_same_boxes, python

pytestmark = pytest.mark.gpu

FRESH_PROCESS = """
import sys
from pathlib import Path
import numpy as np
from boxwright import Detector
from boxwright.export import assert_parity

model, engine, folder = sys.argv[1:]
detector, images = Detector(engine), sorted(Path(folder).glob("*.jpg"))
for together, image in zip(detector(images), images, strict=True):
    np.testing.assert_allclose(together.boxes, detector(image).boxes, atol=0.01)
assert not {"torch", "triton"} & set(sys.modules)
assert assert_parity(model, engine, folder).boxes > 0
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


@pytest.mark.parametrize("mode", ["split", "portable"])
def test_tensorrt_rtx_even_where_tensorrt_is_installed(mode, exported, shapes, tmp_path):
    if not find_spec("tensorrt_rtx"):
        pytest.skip("needs TensorRT-RTX")
    engine = tmp_path / "model.engine"
    built = python("-m", "boxwright", "engine", exported, "-o", engine, "--mode", mode, "--sm", driver.gpu().sm)
    if "sm: expected one of" in built.stderr:
        pytest.skip("TensorRT-RTX has no target for this GPU")
    assert built.returncode == 0 and "TensorRT-RTX" in built.stdout, built.stdout + built.stderr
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


@pytest.fixture(scope="module", params=["engine", "onnx"])
def on_gpu(request, exported, tmp_path_factory):
    if request.param == "onnx":
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("needs onnxruntime-gpu")
        return exported
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("needs TensorRT or TensorRT-RTX")
    path = tmp_path_factory.mktemp("gpu") / "model.engine"
    build_engine(exported, path, max_batch=4)
    return path


def test_graph_replay_matches_plain_launches(on_gpu, pictures):
    replayed, plain = Detector(on_gpu, 0.01), Detector(on_gpu, 0.01)
    plain._runner.use_graph = False
    for images in [*pictures, pictures, pictures[:3], pictures[3:6], *pictures[:3]]:
        pairs = zip(
            *(detector(images if isinstance(images, list) else [images]) for detector in (replayed, plain)), strict=True
        )
        for found, expected in pairs:
            assert_same_boxes(found, expected, 0, 0)
    assert (replayed._runner._graph is not None) == (on_gpu.suffix == ".engine")


def test_frames_that_are_already_on_the_gpu(on_gpu, pictures):
    detector, image = Detector(on_gpu, 0.01), to_pixels(pictures[0])
    tensor = torch.tensor(image).cuda()
    interface = SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    for found in (detector(tensor), detector(tensor.flip(2), bgr=True), detector(interface)):
        assert_same_boxes(found, detector(image), 0, 0)


def test_a_source_that_writes_frames_on_a_stream_of_its_own(on_gpu, pictures):
    detector, images = Detector(on_gpu, 0.01), [torch.tensor(to_pixels(picture)).cuda() for picture in pictures]
    torch.cuda.synchronize()

    def source():
        with torch.cuda.stream(torch.cuda.Stream()):
            for image in images:
                torch.cuda._sleep(50_000_000)
                yield image.clone()

    for result, expected in zip(detector.stream(source()), map(detector, images), strict=True):
        assert_same_boxes(result.detections, expected, 0, 0)


def test_an_image_with_nothing_to_find(on_gpu, pictures):
    assert len(Detector(on_gpu, 1.0)(pictures[0])) == 0


def test_a_class_filter_at_load(on_gpu, pictures):
    every, some = Detector(on_gpu, 0.05)(pictures), Detector(on_gpu, 0.05, classes=["square"])(pictures)
    for found, expected in zip(some, every, strict=True):
        assert_same_boxes(found, expected[expected.labels == 1])


def test_gpu_memory_stays_flat_and_is_freed(on_gpu, pictures):
    images = [to_pixels(picture) for picture in pictures]
    with Detector(on_gpu) as detector:
        for image in images * 2:
            detector(image)
        warm = torch.cuda.mem_get_info()[0]
        for image in images * 200:
            detector(image)
        assert torch.cuda.mem_get_info()[0] >= warm
    assert torch.cuda.mem_get_info()[0] > warm


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions(precision, checkpoint, shapes, tmp_path):
    if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
        pytest.skip("needs TensorRT or TensorRT-RTX")
    export_onnx(checkpoint, tmp_path / "m.onnx", precision=precision, calibration=shapes / "val")
    build_engine(tmp_path / "m.onnx", tmp_path / "m.engine")
    assert assert_parity(checkpoint, tmp_path / "m.engine", shapes).boxes > 0
