"""A TensorRT or TensorRT-RTX engine, in any of the three modes."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.errors import InputError, UnavailableError
from boxwright.plugins import tensorrt_plugin
from boxwright.plugins.cuda import driver
from boxwright.plugins.cuda.plan import kernel_arguments
from boxwright.plugins.cuda.program import LoadedProgram
from boxwright.plugins.spec import Outputs
from boxwright.runtime.backends.base import Backend, Floats, LoadOptions, Stages
from boxwright.runtime.engine_file import EngineFile
from boxwright.runtime.images import Pixels
from boxwright.runtime.onnx_file import IMAGE_SIZES, IMAGES, THRESHOLDS
from boxwright.runtime.trt_library import load_library


def why_not_runnable(file: EngineFile) -> str | None:
    """Why this machine cannot run the engine, or None if it can."""
    if reason := driver.why_no_gpu():
        return reason
    if driver.gpu().sm not in file.sms:
        return f"this machine's {driver.gpu().name} has compute capability {driver.gpu().sm / 10:.1f}"
    library = load_library(file.library)
    if library.version != file.version:
        return f"this machine has {library.name} {library.version}"
    return None


class EngineBackend(Backend):
    def __init__(self, path: Path, options: LoadOptions) -> None:
        file = EngineFile.read(path)
        if options.device == "cpu":
            raise InputError(f"{path} is an engine, which runs only on a GPU: use {file.source} on the CPU.")
        if reason := why_not_runnable(file):
            rebuild = f"rebuild it here with `boxwright engine {file.source} -o {path}`"
            advice = f"use {file.source} on this machine" if driver.why_no_gpu() else rebuild
            raise UnavailableError(f"{path} is {file.summary}, but {reason}: {advice}.")
        self.card, self.max_batch, self._heads = file.card, file.max_batch, file.heads
        self._library, self._gpu, self._lock = load_library(file.library), driver.gpu(), threading.Lock()
        self.description = f"{self._library.name} {self._library.version} ({file.mode} mode) on {self._gpu.name}"
        with self._gpu.current():
            self._load(file)

    def _load(self, file: EngineFile) -> None:
        trt, check, spec = self._library.trt, self._library.check, self.card.operator
        if file.mode == "plugin":
            tensorrt_plugin.register(trt)
        self._runtime = trt.Runtime(self._library.logger)
        self._engine = check(self._runtime.deserialize_cuda_engine(file.plan), "load the engine")
        self._context = check(self._engine.create_execution_context(), "make an execution context")
        self._stream = driver.Stream()

        # Each tensor's shape for one image, and its type
        self._layouts = {
            IMAGES: ((*self.card.size, 3), np.uint8),
            IMAGE_SIZES: ((2,), np.float32),
            THRESHOLDS: ((spec.threshold_count,), np.float32),
            **{name: (shape[1:], kind) for name, (shape, kind) in spec.output_layout(1)._asdict().items()},
        }
        for name, shape in zip(file.heads, spec.head_shapes, strict=False):
            self._layouts[name] = (
                shape,
                np.float16 if self._engine.get_tensor_dtype(name) == trt.float16 else np.float32,
            )
        self._buffers = {name: driver.Buffer(self._empty(name, self.max_batch).nbytes) for name in self._layouts}
        bound = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        for name in bound:
            check(self._context.set_tensor_address(name, self._buffers[name].address), f"bind {name}")
        self._batched = [name for name in (IMAGES, IMAGE_SIZES) if name in bound]

        self._kernels = file.program and LoadedProgram(file.program)
        if file.program:
            self._workspace = driver.Buffer(self.max_batch * file.program.workspace_bytes)
            self._buffers["anchors"] = driver.Buffer(self.card.anchor_table.nbytes)
            self._stream.upload(self.card.anchor_table, self._buffers["anchors"])
            inputs = [self._buffers[name].address for name in (*file.heads, "anchors", IMAGE_SIZES, THRESHOLDS)]
            outputs = [self._buffers[name].address for name in Outputs._fields]
            self._arguments = kernel_arguments(spec, inputs, outputs, self._workspace.address)

    def run(self, images: Pixels, image_sizes: Floats, thresholds: Floats) -> Outputs:
        return Outputs(*self._execute(images, image_sizes, thresholds, Outputs._fields))

    def stages(self, images: Pixels, image_sizes: Floats, thresholds: Floats) -> Stages:
        results = self._execute(images, image_sizes, thresholds, (*Outputs._fields, *self._heads))
        return Stages(None, results[4:] or None, Outputs(*results[:4]))

    def _empty(self, name: str, batch: int) -> NDArray[Any]:
        shape, kind = self._layouts[name]
        return np.empty((batch, *shape), kind)

    def _execute(self, images: Pixels, image_sizes: Floats, thresholds: Floats, wanted: Sequence[str]) -> list[Any]:
        inputs: dict[str, NDArray[Any]] = {IMAGES: images, IMAGE_SIZES: image_sizes, THRESHOLDS: thresholds}
        check = self._library.check
        results = [self._empty(name, len(images)) for name in wanted]
        with self._lock, self._gpu.current():
            for name in self._batched:  # First, as it refuses a batch that the buffers cannot hold.
                check(self._context.set_input_shape(name, inputs[name].shape), f"take {len(images)} images")
            for name, array in inputs.items():
                self._stream.upload(array, self._buffers[name])
            check(self._context.execute_async_v3(self._stream.handle), "run the engine")
            if self._kernels:
                self._kernels.launch(len(images), self._arguments, self._stream.handle)
            for name, array in zip(wanted, results, strict=True):
                self._stream.download(self._buffers[name], array)
            self._stream.wait()
        return results


load = EngineBackend
