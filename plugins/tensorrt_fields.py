"""Text into and out of a TensorRT plugin's fields."""

import ctypes
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from boxwright.errors import GpuError


class TextFields:
    """A field collection, with the Python objects that its C++ side only points to."""

    def __init__(self, trt: ModuleType, texts: Mapping[str, bytes]) -> None:
        self._texts = texts
        self._fields = [trt.PluginField(name, text, trt.PluginFieldType.CHAR) for name, text in texts.items()]
        # The C++ type itself: the conversion from the list type fails when TensorRT asks from a thread of its own.
        self.collection = trt.PluginFieldCollection_(trt.PluginFieldCollection(self._fields))


def read_fields(trt: ModuleType, fields: Any) -> dict[str, bytes]:
    """Each field's text, without the NUL that the ONNX parser adds."""
    probe, readers = trt.PluginField("probe", b"ab", trt.PluginFieldType.CHAR), [_read_data]
    if (10, 3) <= tuple(int(part) for part in trt.__version__.split(".")[:2]) <= (10, 15):
        readers.append(_read_in_place)
    for read in readers:
        if read(probe) == b"ab":
            return {field.name: read(field).rstrip(b"\0") for field in fields}
    raise GpuError(f"TensorRT {trt.__version__} garbles the text of a plugin's fields: use --mode split.")


def _read_data(field: Any) -> bytes:
    return bytes(field.data.tobytes())


def _read_in_place(field: Any) -> bytes:
    """For TensorRT 10.3 to 10.15 under NumPy 2, where `data` is the first byte over and over.

    In those builds, a pybind11 object starts with the address of its `PluginField`: a name, and then the data.
    Under another layout this would read stray memory, so no other version may use it.
    """
    struct = ctypes.c_void_p.from_address(id(field) + object.__basicsize__).value or 0
    _, data = (ctypes.c_void_p * 2).from_address(struct)
    return ctypes.string_at(data or 0, field.size)
