"""The operator as a TensorRT `IPluginV3`, which launches the Triton kernels' PTX on TensorRT's stream and workspace.

Its two fields, `spec` and `program`, are JSON text. They come from the ONNX node when an engine is built, are
serialised into the engine, and come back from it when it is loaded.
"""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from boxwright.errors import GpuError
from boxwright.plugins.cuda.plan import kernel_arguments
from boxwright.plugins.cuda.program import LoadedKernels, Program
from boxwright.plugins.spec import OP_TYPE, OperatorSpec
from boxwright.plugins.tensorrt_fields import TextFields, read_fields

VERSION, NAMESPACE = "1", ""  # What TensorRT's ONNX parser looks for when a node names neither.


@cache
def register(trt: ModuleType) -> Any:
    """Put the creator in the plugin registry of `trt` (`tensorrt` or `tensorrt_lean`), once, and return it.

    Call it before parsing or loading. The registry does not own a creator, so this function's cache keeps it alive.
    """
    plugin_class = _plugin_class(trt)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = OP_TYPE, VERSION, NAMESPACE
            self._fields = TextFields(trt, dict.fromkeys(("spec", "program"), b"\0"))
            self.field_names = self._fields.collection

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            texts = read_fields(trt, fields)
            return plugin_class(OperatorSpec.from_json(texts["spec"]), Program.from_json(texts["program"]))

    creator = Creator()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise GpuError(f"TensorRT refused the plugin {OP_TYPE}: another of that name is already registered.")
    return creator


def _plugin_class(trt: ModuleType) -> type:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, spec: OperatorSpec, program: Program) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = OP_TYPE, VERSION, NAMESPACE
            self.num_outputs = 4
            self.spec, self.program = spec, program
            self._loaded: LoadedKernels | None = None
            self._fields: TextFields | None = None

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.spec, self.program)

        def destroy(self) -> None:
            self._loaded = None

        # Building

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [trt.int32, trt.float32, trt.float32, trt.int32]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            shapes = []
            for shape, _ in self.spec.output_layout(None):
                shapes.append(trt.DimsExprs(len(shape)))
                for axis, length in enumerate(shape):
                    shapes[-1][axis] = inputs[0][0] if length is None else builder.constant(length)
            return shapes

        def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
            """Only the types that the kernels were compiled for, in plain row-major order."""
            halves = (
                [self.program.half_scores] if self.spec.packed else [self.program.half_boxes, self.program.half_scores]
            )
            heads = [trt.float16 if half else trt.float32 for half in halves] * len(self.spec.levels)
            types = [*heads, trt.float32, trt.float32, trt.float32, *self.get_output_data_types([])]
            tensor = tensors[position].desc
            return bool(tensor.format == trt.TensorFormat.LINEAR and tensor.type == types[position])

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Every shape but the batch is fixed by the spec."""

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            return int(inputs[0].max[0]) * self.program.workspace_bytes

        def get_fields_to_serialize(self) -> Any:
            if self._fields is None:
                texts = {"spec": self.spec.to_json().encode(), "program": self.program.to_json().encode()}
                self._fields = TextFields(trt, texts)
            return self._fields.collection

        # Running

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def set_tactic(self, tactic: int) -> None:
            """There is only the default one."""

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """TensorRT calls this before the first `enqueue`, which then has nothing to load."""
            if self._loaded is None:
                self._loaded = LoadedKernels(self.program.kernels)

        def enqueue(
            self,
            input_descriptions: Sequence[Any],
            output_descriptions: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            if self._loaded is None:
                raise GpuError("The plugin was run before TensorRT gave it its shapes.")
            arguments = kernel_arguments(self.spec, inputs, outputs, workspace)
            self._loaded.launch(input_descriptions[0].dims[0], arguments, stream)

    return Plugin
