"""Describing frames to the resize kernel, and getting those on the host to the GPU."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from boxwright.errors import InputError, expect, needs_extra
from boxwright.plugins.cuda import driver
from boxwright.runtime.frames import DeviceFrame, Frame
from boxwright.runtime.images import Pixels, check_layout


class Layout(NamedTuple):
    """Where a frame's pixels are: the address of its first red value, and its strides in bytes."""

    address: int
    height: int
    width: int
    row_stride: int
    column_stride: int
    channel_stride: int

    def reversed_channels(self) -> "Layout":
        return self._replace(address=self.address + 2 * self.channel_stride, channel_stride=-self.channel_stride)


def view_of(frame: DeviceFrame, stream: int) -> tuple[Layout, Any]:
    """The frame where it lies, and a view to hold while it is read. `stream` waits for the work that writes it."""
    with needs_extra("gpu", "Reading an image on the GPU"):
        from cuda.core.utils import StridedMemoryView
    array = frame.array
    if not hasattr(array, "__dlpack__") and (interface := array.__cuda_array_interface__)["version"] < 3:
        # Version 2 names no stream, so wait for the default one.
        array = SimpleNamespace(
            __cuda_array_interface__={**interface, "version": 3, "stream": driver.DEFAULT_STREAM}, owner=array
        )
    try:
        view = StridedMemoryView.from_any_interface(array, stream)
    except BufferError as error:
        raise InputError(f"The image cannot be read on the GPU: {error}.") from error
    check_layout(view.dtype, view.shape)
    expect(view.device_id <= 0, "image", "an array on GPU 0, where the model runs", f"one on GPU {view.device_id}")
    height, width, _ = view.shape
    layout = Layout(view.ptr, height, width, *(view.strides or (3 * width, 3, 1)))
    return layout.reversed_channels() if frame.bgr else layout, view


class Staging:
    """Pinned and device memory for host frames. It grows to the largest batch seen, and is then reused."""

    def __init__(self, stream: driver.Stream) -> None:
        self._stream = stream
        self._host, self._device = driver.pinned_bytes(1), driver.Buffer(1)
        self._views: list[Any] = []

    def place(self, frames: Sequence[Frame]) -> list[Layout]:
        """Queue what makes `frames` readable on the stream, which must be idle."""
        needed = sum(frame.nbytes for frame in frames if not isinstance(frame, DeviceFrame))
        if needed > len(self._host):
            self._host, self._device = driver.pinned_bytes(needed), driver.Buffer(needed)
        layouts, used = [], 0
        for frame in frames:
            if isinstance(frame, DeviceFrame):
                layout, view = view_of(frame, self._stream.handle)
                self._views.append(view)
            else:
                layout, used = self._upload(frame, used), used + frame.nbytes
            layouts.append(layout)
        return layouts

    def release(self) -> None:
        """Let go of the callers' frames, once the stream has read them."""
        self._views.clear()

    def _upload(self, pixels: Pixels, offset: int) -> Layout:
        if pixels.strides[2] < 0:  # A reversed view of BGR, which the kernel reads backwards at no cost.
            return self._upload(pixels[..., ::-1], offset).reversed_channels()
        pinned = self._host[offset : offset + pixels.nbytes].reshape(pixels.shape)
        np.copyto(pinned, pixels)
        self._stream.upload(pinned, self._device.address + offset)
        return Layout(self._device.address + offset, *pinned.shape[:2], *pinned.strides)
