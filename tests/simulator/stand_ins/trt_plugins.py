"""TensorRT's plugin classes and registry, and the calls that it makes to a plugin while it builds and runs."""

import numpy as np
import onnx

from boxwright.plugins.cuda import driver
from tests.simulator.stand_ins.network import dtype_of, shape_of
from tests.simulator.stand_ins.trt_types import (
    PluginCapabilityType,
    PluginFieldType,
    TensorFormat,
    TensorRTPhase,
    _data_type,
)

IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime, IPluginCreatorV3One = (
    type(f"IPlugin{name}", (), {}) for name in ("V3", "V3OneCore", "V3OneBuild", "V3OneRuntime", "CreatorV3One")
)
PluginFieldCollection = PluginFieldCollection_ = list


class PluginField:
    def __init__(self, name, data, type):
        self.name, self.data, self.type, self.size = name, np.frombuffer(data, np.uint8), type, len(data)


class IPluginRegistry:
    def __init__(self):
        self._creators = {}

    def register_creator(self, creator, plugin_namespace=""):
        key = (creator.name, creator.plugin_version, plugin_namespace)
        return self._creators.setdefault(key, creator) is creator

    def get_creator(self, type, version, plugin_namespace=""):
        return self._creators.get((type, version, plugin_namespace))


_registry = IPluginRegistry()


def get_plugin_registry():
    return _registry


class DimsExprs:
    def __init__(self, rank):
        self._lengths = [None] * rank

    def __setitem__(self, axis, length):
        self._lengths[axis] = length


class IExprBuilder:
    def constant(self, arg0, /):
        return arg0


class PluginTensorDesc:
    def __init__(self, value, batch):
        self.dims, self.type, self.format = shape_of(value, batch), _data_type(dtype_of(value)), TensorFormat.LINEAR


class DynamicPluginTensorDesc:
    def __init__(self, value, max_batch):
        self.desc, self.max = PluginTensorDesc(value, -1), shape_of(value, max_batch)


def _plugin_node(model):
    return next((node for node in model.graph.node if node.domain), None)


def _create(node, phase, ending):
    fields = [PluginField(field.name, field.s + ending, PluginFieldType.CHAR) for field in node.attribute]
    return _registry.get_creator(node.op_type, "1").create_plugin(node.name, fields, phase)


def _tensors(model, node):
    """The node's inputs and its outputs."""
    graph = model.graph
    known = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    for tensor in graph.initializer:
        known[tensor.name] = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    return [known[name] for name in node.input], [known[name] for name in node.output]


def _build_plugin(model, max_batch):
    """Hold the plugin to its node's types and shapes, store its fields in the node, and give its workspace's size."""
    node = _plugin_node(model)
    plugin = _create(node, TensorRTPhase.BUILD, ending=b"\0").clone()  # The parser ends each string with a NUL.
    build = plugin.get_capability_interface(PluginCapabilityType.BUILD)
    inputs, outputs = (
        [DynamicPluginTensorDesc(value, max_batch) for value in group] for group in _tensors(model, node)
    )
    assert build.num_outputs == len(outputs)
    assert build.get_output_data_types([each.desc.type for each in inputs]) == [each.desc.type for each in outputs]
    shapes = build.get_output_shapes([each.max for each in inputs], [], IExprBuilder())
    assert [tuple(shape._lengths) for shape in shapes] == [each.max for each in outputs]
    tensors = inputs + outputs
    assert all(build.supports_format_combination(position, tensors, len(inputs)) for position in range(len(tensors)))
    build.configure_plugin(inputs, outputs)
    del node.attribute[:]
    for field in plugin.get_capability_interface(PluginCapabilityType.RUNTIME).get_fields_to_serialize():
        node.attribute.append(onnx.helper.make_attribute(field.name, field.data.tobytes()))
    workspace_bytes = build.get_workspace_size(inputs, outputs)
    plugin.destroy()
    return workspace_bytes


class _PluginLayer:
    """A plugin in an execution context, with its workspace and its constant inputs on the device."""

    def __init__(self, model, workspace_bytes):
        node = _plugin_node(model)
        self._plugin = _create(node, TensorRTPhase.RUNTIME, ending=b"").attach_to_context(None)
        self._tensors, self._batch = _tensors(model, node), None
        self._workspace, self._constants, stream = driver.Buffer(workspace_bytes), {}, driver.Stream()
        for tensor in model.graph.initializer:
            if tensor.name in node.input:
                array = onnx.numpy_helper.to_array(tensor)
                self._constants[tensor.name] = driver.Buffer(array.nbytes)
                stream.upload(array, self._constants[tensor.name].address)
                stream.wait()

    def queue(self, addresses, batch, stream):
        descriptions = [[PluginTensorDesc(value, batch) for value in group] for group in self._tensors]
        if batch != self._batch:
            self._plugin.set_tactic(0)
            self._plugin.on_shape_change(*descriptions)
            self._batch = batch
        addresses = addresses | {name: buffer.address for name, buffer in self._constants.items()}
        inputs, outputs = ([addresses[value.name] for value in group] for group in self._tensors)
        self._plugin.enqueue(*descriptions, inputs, outputs, self._workspace.address, stream)
