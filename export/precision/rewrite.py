"""Writing precision into a network's graph: FP16 as types and casts, INT8 as symmetric Q/DQ pairs."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

# Operators that run in FP16 on every target. Others, such as normalisations, stay in FP32.
HALF_OPERATORS = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "MaxPool", "AveragePool", "Resize", "Pad"}
    | {"Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Mish", "Softmax"}
    | {"Concat", "Split", "Slice", "Reshape", "Transpose", "GlobalAveragePool", "Identity"}
)
LEVELS = 127
SMALLEST_SCALE = 1e-12  # A dead channel still needs a positive one.


class Rewriter:
    """Makes lower-precision copies of an FP32 network. A layer is known by the name of its first output.

    Attributes:
        half_layers: those that can be FP16. What follows the last convolutions is geometry, which stays FP32.
        tensors: for each of those, the computed FP32 tensors that it reads or writes.
        convolutions: for each that can be INT8, its input's name and its multiply-adds for one image.
    """

    def __init__(self, network: onnx.ModelProto) -> None:
        self.network = onnx.shape_inference.infer_shapes(_without_constant_nodes(network), data_prop=True)
        graph = gs.import_onnx(self.network)
        self.half_layers: list[str] = []
        self.convolutions: dict[str, tuple[str, int]] = {}
        self.tensors: dict[str, list[str]] = {}
        self.titles: dict[str, str] = {}
        before_a_convolution: set[str] = set()
        for node in reversed(graph.nodes):
            name = node.outputs[0].name
            if node.op == "Conv" or any(output.name in before_a_convolution for output in node.outputs):
                before_a_convolution.update(tensor.name for tensor in node.inputs)
                if node.op in HALF_OPERATORS and node.outputs[0].dtype == np.float32:
                    self.half_layers.insert(0, name)
                    computed = [tensor for tensor in (*node.inputs, *node.outputs) if isinstance(tensor, gs.Variable)]
                    self.tensors[name] = [tensor.name for tensor in computed if tensor.dtype == np.float32]
                    self.titles[name] = f"{node.op} {name}"
            if node.op == "Conv" and isinstance(node.inputs[1], gs.Constant):
                cells = math.prod(side for side in (node.outputs[0].shape or [])[2:] if isinstance(side, int))
                self.convolutions[name] = (node.inputs[0].name, cells * math.prod(node.inputs[1].shape))
                self.titles[name] = f"Conv {node.inputs[1].name.removesuffix('.weight')}"

    def lower(self, half: Collection[str], int8: Mapping[str, float]) -> onnx.ModelProto:
        """A copy with the layers in `half` in FP16, and the convolutions in `int8` quantised at those input scales."""
        graph = gs.import_onnx(self.network)
        made: dict[tuple[str, str], gs.Tensor] = {}

        def as_type(tensor: gs.Tensor, kind: Any) -> gs.Tensor:
            if tensor.dtype not in (np.float16, np.float32) or tensor.dtype == kind:
                return tensor
            name = f"{tensor.name}/{np.dtype(kind)}"
            if (name, "") not in made:
                if isinstance(tensor, gs.Constant):
                    with np.errstate(over="ignore"):  # Measuring finds what overflows.
                        made[name, ""] = gs.Constant(name, tensor.values.astype(kind))
                else:
                    made[name, ""] = gs.Variable(name, kind, tensor.shape)
                    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
                    graph.layer(op="Cast", inputs=[tensor], outputs=[made[name, ""]], attrs={"to": to})
            return made[name, ""]

        def quantised(tensor: gs.Tensor, scale: Any) -> gs.Tensor:
            if (tensor.name, "int8") not in made:
                scale = np.maximum(scale, SMALLEST_SCALE).astype(tensor.dtype)
                settings = [gs.Constant(f"{tensor.name}/scale", np.asarray(scale))]
                settings.append(gs.Constant(f"{tensor.name}/zero", np.zeros(np.shape(scale), np.int8)))
                whole = gs.Variable(f"{tensor.name}/int8", np.int8, tensor.shape)
                made[tensor.name, "int8"] = back = gs.Variable(f"{tensor.name}/dequantised", tensor.dtype, tensor.shape)
                axis = {"axis": 0} if np.ndim(scale) else {}
                graph.layer(op="QuantizeLinear", inputs=[tensor, *settings], outputs=[whole], attrs=axis)
                graph.layer(op="DequantizeLinear", inputs=[whole, *settings], outputs=[back], attrs=axis)
            return made[tensor.name, "int8"]

        for node in list(graph.nodes):
            name = node.outputs[0].name
            # Q/DQ and what follows them are typed FP32, as FP16 scales are reported to fail on Orin (NVIDIA/TensorRT
            # issue 4832). TensorRT fuses them into INT8 kernels either way.
            follows_full = any(isinstance(tensor, gs.Variable) and tensor.dtype == np.float32 for tensor in node.inputs)
            halved = name in half and name not in int8 and not (int8 and node.op != "Conv" and follows_full)
            kind = np.float16 if halved else np.float32
            # A Resize's scales are FP32 whatever it resizes, and a Shape reads no values.
            for index in range({"Resize": 1, "Shape": 0}.get(node.op, len(node.inputs))):
                node.inputs[index] = as_type(node.inputs[index], kind)
            if halved:
                for output in node.outputs:
                    output.dtype = np.float16 if output.dtype == np.float32 else output.dtype
            if name in int8:
                # A copy for each convolution, as RetinaNet's levels share weights and TensorRT fuses a Q/DQ into one.
                weights = gs.Constant(f"{name}/weights", node.inputs[1].values)
                node.inputs[0] = quantised(node.inputs[0], int8[name])
                peaks = np.abs(weights.values.astype(np.float32)).reshape(len(weights.values), -1).max(1)
                node.inputs[1] = quantised(weights, peaks / LEVELS)
        if len({np.dtype(head.dtype) for head in graph.outputs}) > 1:  # The operator takes one type on all levels.
            graph.outputs = [as_type(head, np.float32) for head in graph.outputs]
        lowered: onnx.ModelProto = gs.export_onnx(graph.cleanup().toposort())
        lowered.ir_version = self.network.ir_version
        return lowered


def _without_constant_nodes(network: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with each `Constant` node as an initializer, as some exporters write weights the first way."""
    graph = gs.import_onnx(network)
    for node in graph.nodes:
        if node.op == "Constant" and "value" in node.attrs:
            node.outputs[0].to_constant(node.attrs["value"].values)
            node.outputs.clear()
    copy: onnx.ModelProto = gs.export_onnx(graph.cleanup())
    copy.ir_version = network.ir_version
    return copy
