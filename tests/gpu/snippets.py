"""A few lines of PTX as a kernel, in which each thread has one input row and one result."""

import numpy as np

from boxwright.plugins.cuda import driver
from tests.gpu.device_array import DeviceArray

KERNEL = """
.version {version}
.target sm_{target}
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry snippet(.param .u64 inputs, .param .u64 outputs)
{{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<8>, %thread, %index, %tile;
    .reg .b64 %d<4>, %input, %output;
    mov.u32 %thread, %tid.x;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mad.lo.s32 %index, %r0, %r1, %thread;
    mov.u32 %tile, tile;
    ld.param.b64 %input, [inputs];
    ld.param.b64 %output, [outputs];
    mad.wide.u32 %input, %index, 24, %input;
    mad.wide.u32 %output, %index, 8, %output;
    ld.global.b64 %d1, [%input];
    ld.global.b64 %d2, [%input+8];
    ld.global.b64 %d3, [%input+16];
    cvt.u32.u64 %r1, %d1;
    cvt.u32.u64 %r2, %d2;
    cvt.u32.u64 %r3, %d3;
    cvt.u16.u64 %h1, %d1;
    cvt.u16.u64 %h2, %d2;
    {body}
    st.global.b{bits} [%output], %{result}0;
    ret;
}}
"""
REGISTERS = {16: "h", 32: "r", 64: "d"}
SHARED_BYTES = 1024


def run_snippet(body, *columns, dtype=np.int32, threads=32, target=75):
    """Up to three `columns` are in the registers %h, %r and %d numbered from 1. The result goes in number 0."""
    bits, inputs = 8 * np.dtype(dtype).itemsize, np.zeros((len(columns[0]), 3), np.uint64)
    for index, column in enumerate(columns):
        inputs[:, index] = column.view(f"u{column.itemsize}")
    version = "8.0" if target <= 90 else "8.8"
    ptx = KERNEL.format(version=version, body=body, bits=bits, result=REGISTERS[bits], target=target)
    source, results = DeviceArray(inputs), DeviceArray(np.zeros(len(inputs), np.uint64))
    arguments = np.array([source.address, results.address], np.uint64)
    pointers = arguments.ctypes.data + np.array([0, 8], np.uint64)
    with driver.gpu().current():
        function, stream = driver.Function(ptx, "snippet", SHARED_BYTES), driver.Stream()
        function.launch((len(inputs) // threads, 1), threads, stream.handle, pointers.ctypes.data)
        stream.wait()
    return results.to_host().astype(f"u{bits // 8}").view(dtype)
