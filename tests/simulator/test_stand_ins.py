"""The stand-ins offer only what the real bindings do, with the same parameters."""

import inspect
import re
from enum import IntEnum

import onnxruntime
import pytest

from tests.simulator.stand_ins import cuda_provider, trt_builder, trt_plugins, trt_runtime, trt_types

STAND_INS = {
    name: value
    for module in (trt_types, trt_plugins, trt_builder, trt_runtime)
    for name, value in vars(module).items()
    if inspect.isclass(value) and value.__module__ == module.__name__ and not name.startswith("_")
}
# TensorRT alone makes these, so their constructors are the stand-in's own.
MADE_BY_USERS = ("Builder", "OnnxParser", "Runtime", "PluginField")


def public(kind):
    return [name for name in vars(kind) if not name.startswith("_")]


def overloads(method):
    """The names of the parameters in each signature of a pybind11 docstring."""
    signatures = re.findall(r"\w\((self: .*)\) -> ", method.__doc__)
    return [re.findall(r"(?:^|, )(\w+): ", signature) for signature in signatures]


@pytest.mark.parametrize("name", STAND_INS)
def test_tensorrts_signatures(name):
    """TensorRT-RTX has the whole API, and tensorrt-lean has the runtime of TensorRT itself."""
    ours, rtx = STAND_INS[name], pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX, from the rtx extra")
    lean = pytest.importorskip("tensorrt_lean", reason="needs tensorrt-lean, from the dev extra")
    real = getattr(rtx, name)
    if issubclass(ours, IntEnum):
        assert set(ours.__members__) <= {*real.__members__, *trt_types._OTHER_TARGETS}
        return
    for member in public(ours) + ["__init__"] * (name in MADE_BY_USERS):
        assert hasattr(real, member)
        if inspect.isfunction(method := getattr(ours, member)):
            parameters = list(inspect.signature(method).parameters)
            assert parameters in overloads(getattr(real, member))
            if name in ("Runtime", "ICudaEngine", "IExecutionContext") and hasattr(getattr(lean, name), member):
                assert parameters in overloads(getattr(getattr(lean, name), member))


@pytest.mark.parametrize("ours", [cuda_provider.InferenceSession, cuda_provider.IOBinding])
def test_onnx_runtimes_signatures(ours):
    real = getattr(onnxruntime, ours.__name__)
    for member in public(ours) + ["__init__"] * (ours is cuda_provider.InferenceSession):
        names = (list(inspect.signature(getattr(kind, member)).parameters) for kind in (ours, real))
        assert next(names) == next(names)
