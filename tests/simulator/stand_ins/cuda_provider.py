"""A stand-in for ONNX Runtime's CUDA provider."""

import onnx
import onnxruntime

from boxwright.plugins.cuda import driver
from tests.simulator.stand_ins.network import Network, dtype_of, shape_of

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class IOBinding:
    def __init__(self):
        self.tensors, self.addresses = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        self.tensors[name], self.addresses[name] = (element_type, tuple(shape)), buffer_ptr

    def bind_output(self, name, device_type="cpu", device_id=0, element_type=None, shape=None, buffer_ptr=None):
        self.bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)


class InferenceSession:
    def __init__(self, path_or_bytes, sess_options=None, providers=None, provider_options=None, **kwargs):
        self._network = Network(onnx.load_model_from_string(path_or_bytes))
        self._stream = int(providers[0][1]["user_compute_stream"])

    def disable_fallback(self):
        """It has none."""

    def get_providers(self):
        return [CUDA, CPU]

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, iobinding, run_options=None):
        """Like the real one, it waits for its stream."""
        network = self._network
        batch = iobinding.tensors[network.inputs[0].name][1][0]
        wanted = {value.name: (dtype_of(value), shape_of(value, batch)) for value in network.inputs + network.outputs}
        assert iobinding.tensors == wanted
        network.queue(iobinding.addresses, batch, self._stream)
        driver._call("cuStreamSynchronize", self._stream)


def install(monkeypatch):
    real = onnxruntime.InferenceSession

    def open_session(model, settings=None, providers=None, **options):
        on_gpu = providers and providers[0][0] == CUDA
        return (InferenceSession if on_gpu else real)(model, settings, providers, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
