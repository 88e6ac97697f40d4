"""The plugin on TensorRT 11's real classes and registry, which tensorrt-lean has."""

import gc
import json

import pytest

from boxwright.plugins import tensorrt_plugin
from boxwright.plugins.cuda.compiler import compile_plan
from boxwright.plugins.cuda.plan import Plan
from boxwright.plugins.spec import OP_TYPE
from tests.plugins.test_cuda import RETINANET

trt = pytest.importorskip("tensorrt_lean", reason="needs tensorrt-lean, from the dev extra")


def create(spec, program, phase="BUILD"):
    """As the ONNX parser does it: through the registry's C++ side, with strings that end in NUL."""
    tensorrt_plugin.register(trt)
    creator = trt.get_plugin_registry().get_creator(OP_TYPE, "1", "")
    texts = {"spec": f"{spec.to_json()}\0".encode(), "program": f"{program.to_json()}\0".encode()}
    fields = [trt.PluginField(name, text, trt.PluginFieldType.CHAR) for name, text in texts.items()]
    collection = trt.PluginFieldCollection(fields)
    return trt.IPluginCreatorV3One.create_plugin(creator, "node", collection, getattr(trt.TensorRTPhase, phase))


@pytest.fixture(scope="module")
def plugin():
    return create(RETINANET, compile_plan(Plan(RETINANET, True, True), 75))


def test_the_creator_is_registered_once():
    creator = tensorrt_plugin.register(trt)
    gc.collect()
    assert tensorrt_plugin.register(trt) is creator is trt.get_plugin_registry().get_creator(OP_TYPE, "1", "")
    assert [field.name for field in creator.field_names] == ["spec", "program"]


def test_fields_round_trip(plugin):
    fields = plugin.clone().attach_to_context(None)
    serialised = fields.get_fields_to_serialize()
    gc.collect()
    assert json.loads(serialised[0].data.tobytes())["classes"] == 80
    loaded = trt.IPluginCreatorV3One.create_plugin(
        tensorrt_plugin.register(trt), "node", serialised, trt.TensorRTPhase.RUNTIME
    )
    assert loaded is not plugin and (loaded.spec, loaded.program) == (RETINANET, plugin.program)
    assert (loaded.plugin_name, loaded.plugin_version, loaded.plugin_namespace, loaded.num_outputs) == (
        OP_TYPE,
        "1",
        "",
        4,
    )


def test_it_offers_each_capability(plugin):
    for kind in trt.PluginCapabilityType.__members__.values():
        assert trt.IPluginV3.get_capability_interface(plugin, kind) is plugin


def test_formats_and_workspace(plugin):
    """tensorrt-lean lacks the builder's types, which TensorRT-RTX has."""
    trt = pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX, from the rtx extra")
    plugin = tensorrt_plugin._plugin_class(trt)(plugin.spec, plugin.program)

    def described(kind, layout=trt.TensorFormat.LINEAR):
        tensor = trt.DynamicPluginTensorDesc()
        tensor.desc.type, tensor.desc.format, tensor.max = kind, layout, trt.Dims([8, 36, 80, 80])
        return tensor

    kinds = [trt.float16] * 10 + [trt.float32] * 3 + [trt.int32, trt.float32, trt.float32, trt.int32]
    tensors = [described(kind) for kind in kinds]
    assert all(plugin.supports_format_combination(position, tensors, 13) for position in range(17))
    assert not plugin.supports_format_combination(0, [described(trt.float32)], 13)
    assert not plugin.supports_format_combination(0, [described(trt.float16, trt.TensorFormat.HWC8)], 13)
    assert plugin.get_workspace_size(tensors[:13], tensors[13:]) == 8 * plugin.program.workspace_bytes
