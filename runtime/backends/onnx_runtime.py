"""An ONNX file: the network on ONNX Runtime, then the Numba kernel."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime

from boxwright.errors import InputError, UnavailableError
from boxwright.plugins.cpu import operator
from boxwright.plugins.spec import Outputs
from boxwright.runtime.backends.base import Backend, Floats, LoadOptions, Stages
from boxwright.runtime.images import Pixels
from boxwright.runtime.onnx_file import IMAGES, NETWORK_INPUT, OnnxFile

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxRuntimeBackend(Backend):
    def __init__(self, path: Path, options: LoadOptions) -> None:
        self._path, self._file, self._threads = path, OnnxFile.read(path), options.threads
        self.card = self._file.card
        offered = CUDA in onnxruntime.get_available_providers()
        if options.device == "cuda" and not offered:
            raise UnavailableError(f"{path} cannot run on a GPU without onnxruntime-gpu: install the gpu extra.")
        wanted = offered and options.device != "cpu"
        if wanted and hasattr(onnxruntime, "preload_dlls"):  # From 1.21, it can find the CUDA libraries of pip.
            onnxruntime.preload_dlls()
        self._network = self._session(self._file.heads, [(CUDA, {"use_tf32": 0}), CPU] if wanted else [CPU])
        on_gpu = CUDA in self._network.get_providers()
        if wanted and not on_gpu:
            problem = f"ONNX Runtime could not start its CUDA provider for {path}"
            if options.device == "cuda":
                raise UnavailableError(f"{problem}: check the driver, CUDA and cuDNN.")
            warnings.warn(f"{problem}, so it runs on the CPU.", RuntimeWarning, stacklevel=2)
        self._network.disable_fallback()  # It would move to the CPU after a failed run.
        self.max_batch = 8 if on_gpu else 1  # On a CPU, one image's activations stay in cache.
        provider = "CUDA" if on_gpu else "CPU"
        self.description = f"ONNX Runtime {onnxruntime.__version__} ({provider} provider) and the Numba kernel"

    def run(self, images: Pixels, image_sizes: Floats, thresholds: Floats) -> Outputs:
        return self._finish(self._network.run(None, {IMAGES: images}), image_sizes, thresholds)

    def stages(self, images: Pixels, image_sizes: Floats, thresholds: Floats) -> Stages:
        heads = self._network.run(None, {IMAGES: images})
        (network_input,) = self._input_stage.run(None, {IMAGES: images})
        return Stages(network_input, heads, self._finish(heads, image_sizes, thresholds))

    def _finish(self, heads: list[Any], image_sizes: Floats, thresholds: Floats) -> Outputs:
        arguments = (heads, self.card.anchor_table, image_sizes, thresholds)
        self.card.operator.check_shapes(*arguments)
        return operator.run(self.card.operator, *arguments, self._threads)

    @cached_property
    def _input_stage(self) -> Any:
        return self._session([NETWORK_INPUT], [CPU])

    def _session(self, outputs: Sequence[str], providers: list[Any]) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self._threads or 0
        settings.log_severity_level = 3
        try:
            return onnxruntime.InferenceSession(self._file.up_to(outputs).SerializeToString(), settings, providers)
        except Exception as error:  # Its errors share no narrower base.
            raise InputError(f"ONNX Runtime cannot load {self._path} ({error}): export it again.") from error


load = OnnxRuntimeBackend
