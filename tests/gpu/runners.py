"""The ways to run a network on a GPU. Where a stand-in replaces NVIDIA's library, the test's name says so."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import onnxruntime
import pytest

from boxwright.export import build_engine
from boxwright.plugins.cuda import driver
from tests import simulator
from tests.simulator import stand_ins
from tests.simulator.stand_ins import cuda_provider

HAS_CUDA_PROVIDER = not simulator.device and cuda_provider.CUDA in onnxruntime.get_available_providers()


class Runner(NamedTuple):
    library: str
    mode: str | None = None  # of an engine

    @property
    def stands_in(self):
        return stand_ins.stands_in(self.library) if self.mode else not HAS_CUDA_PROVIDER

    def __str__(self):
        return "-".join(filter(None, [*self, "stand_in" if self.stands_in else None]))

    def obstacle(self):
        """Why this cannot run here, or None."""
        assert self.stands_in or not simulator.device, "The simulated device must run every stand-in, and skip none."
        if not find_spec(self.library):
            return f"needs {self.library}, or `-m gpu`, which brings its stand-in"
        if self.library == "tensorrt_rtx" and not hasattr(
            import_module(self.library).ComputeCapability, f"SM{driver.gpu().sm}"
        ):
            return "TensorRT-RTX does not run on this GPU"
        return None

    def select(self, monkeypatch):
        """Make this what the product chooses."""
        if reason := self.obstacle():
            pytest.skip(reason)
        if self.library == "tensorrt_rtx":
            monkeypatch.setitem(sys.modules, "tensorrt", None)
        if not self.mode and self.stands_in:
            cuda_provider.install(monkeypatch)

    def prepare(self, onnx_file, folder, monkeypatch, **options):
        """The file that makes a `Detector` run `onnx_file` this way, for as long as `monkeypatch` lasts."""
        self.select(monkeypatch)
        if not self.mode:
            return onnx_file
        built = build_engine(onnx_file, folder / "model.engine", self.mode, **options)
        assert (built.library, built.mode) == self
        return folder / "model.engine"


PLUGIN, SPLIT, PORTABLE = (Runner("tensorrt", mode) for mode in ("plugin", "split", "portable"))
RTX_SPLIT, RTX_PORTABLE = (Runner("tensorrt_rtx", mode) for mode in ("split", "portable"))
CUDA_PROVIDER = Runner("onnxruntime")
ENGINES = [PLUGIN, SPLIT, PORTABLE, RTX_SPLIT, RTX_PORTABLE]


def runnable(*runners):
    """Those that run here, for a test that goes through several."""
    return [runner for runner in runners if not runner.obstacle()] or pytest.skip(runners[0].obstacle())
