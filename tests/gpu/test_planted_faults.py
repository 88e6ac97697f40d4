"""Faults that the simulated device must catch, planted in the product's own kernels and calls, and in small ones."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from boxwright.errors import GpuError
from boxwright.plugins import detection_output
from boxwright.plugins.cuda import driver, operator
from boxwright.plugins.cuda.compiler import compile_plan
from boxwright.plugins.cuda.plan import Plan
from tests.gpu.snippets import SHARED_BYTES, run_snippet
from tests.plugins.cases import assert_exact, make_case
from tests.plugins.test_cuda import YOLO

pytestmark = pytest.mark.gpu
CASE = make_case(YOLO, dtype=np.float16, iou=0.6)
NUMBERS = np.arange(64, dtype=np.int32)


@pytest.fixture(autouse=True)
def device(simulated):
    if not simulated:
        pytest.skip("plants faults, which is for the simulated device only")
    operator.load.cache_clear()
    yield simulated
    operator.load.cache_clear()
    simulated.faults.clear()


def plant(monkeypatch, change):
    """From now on, the operator runs `change(program)`."""
    monkeypatch.setattr(operator, "compile_plan", lambda plan, sm: change(compile_plan(plan, sm)))
    operator.load.cache_clear()


def run_operator():
    assert_exact(CASE, detection_output(*CASE, backend="cuda"))


def test_a_write_past_an_output(device, monkeypatch):
    buffer, labels_size = driver.Buffer, 4 * YOLO.rows
    monkeypatch.setattr(driver, "Buffer", lambda size: buffer(size - 1 if size == labels_size else size))
    with pytest.raises(GpuError, match="ILLEGAL_ADDRESS"):
        run_operator()
    assert re.search(r"`.*st\.global.*` *: lane \d+ is out of bounds", device.faults[0])


def test_too_little_shared_memory(device, monkeypatch):
    def halved(program):
        return replace(program, kernels=[replace(k, shared_bytes=k.shared_bytes // 2) for k in program.kernels])

    plant(monkeypatch, halved)
    with pytest.raises(GpuError, match="ILLEGAL_ADDRESS"):
        run_operator()
    assert "shared" in device.faults[0]


def each_without_one_barrier(program):
    for index, kernel in enumerate(program.kernels):
        for barrier in re.finditer(r"bar\.sync\s+0;", kernel.ptx):
            kernels = list(program.kernels)
            kernels[index] = replace(kernel, ptx=kernel.ptx[: barrier.start()] + kernel.ptx[barrier.end() :])
            yield replace(program, kernels=kernels)


def test_one_barrier_removed_from_the_operator(device, monkeypatch):
    """Triton also places barriers that this input does not need, so the first one that matters ends the search."""
    run_operator()
    with pytest.raises((AssertionError, GpuError)):
        for broken in each_without_one_barrier(compile_plan(Plan(YOLO, True, True), device.sm)):
            plant(monkeypatch, lambda _, broken=broken: broken)
            run_operator()
    assert not any("know" in fault or "Traceback" in fault for fault in device.faults)


def test_swapped_arguments(monkeypatch):
    arguments = operator.kernel_arguments

    def swapped(spec, inputs, outputs, workspace):
        counts, boxes, *others = outputs
        return arguments(spec, inputs, [boxes, counts, *others], workspace)

    monkeypatch.setattr(operator, "kernel_arguments", swapped)
    with pytest.raises(GpuError, match="ILLEGAL_ADDRESS"):
        run_operator()


EXCHANGE = """
    mad.lo.s32 %r4, %thread, 4, %tile; st.shared.b32 [%r4], %r1; {}
    xor.b32 %r4, %r4, 128; ld.shared.b32 %r0, [%r4];
"""


@pytest.mark.parametrize(("order", "first"), [("forward", slice(32)), ("backward", slice(32, 64))])
def test_without_a_barrier_the_first_warp_reads_poison(order, first, device):
    device.order = order
    assert run_snippet(EXCHANGE.format("bar.sync 0;"), NUMBERS, threads=64).tolist() == (NUMBERS ^ 32).tolist()
    assert set(run_snippet(EXCHANGE.format(""), NUMBERS, threads=64)[first]) == {0x5A5A5A5A}


def test_blocks_and_lanes_take_their_turns_in_each_order(device):
    take_a_ticket = "ld.param.b64 %d0, [inputs]; atom.global.add.u32 %r0, [%d0+8], 1;"
    tickets = {}
    for device.order in ("forward", "backward", "shuffled"):
        tickets[device.order] = run_snippet(take_a_ticket, np.zeros(256, np.int32)).tolist()
    assert tickets["forward"] == tickets["backward"][::-1] == sorted(tickets["shuffled"]) == list(range(256))
    assert tickets["shuffled"] not in (tickets["forward"], tickets["backward"])


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("ld.global.b32 %r0, [%input+-4];", "ILLEGAL_ADDRESS", "lane 0 is out of bounds"),
        ("st.global.b8 [%output+8], %h1;", "ILLEGAL_ADDRESS", "lane 31 is out of bounds"),
        (f"st.shared.b8 [%tile+{SHARED_BYTES}], %h1;", "ILLEGAL_ADDRESS", "out of bounds"),
        ("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%input];", "MISALIGNED_ADDRESS", "misaligned"),
        ("ld.shared.b32 %r0, [%tile+2];", "MISALIGNED_ADDRESS", "misaligned"),
        ("setp.lt.s32 %p0, %thread, 5; @%p0 bar.sync 0;", "LAUNCH_FAILED", "not all threads"),
        ("setp.lt.s32 %p0, %thread, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "LAUNCH_FAILED", "not all threads"),
        ("AGAIN: bra AGAIN;", "LAUNCH_FAILED", "does not end"),
        ("sin.approx.f32 %r0, %r1;", "INVALID_PTX", "does not know the instruction sin"),
        ("add.ftz.f32 %r0, %r1, %r2;", "INVALID_PTX", "does not know the instruction add.ftz"),
        ("add.s32 %r0, %r1, %r2, %r3;", "INVALID_PTX", "does not know this form"),
        ("mov.u32 %r0, %clock;", "INVALID_PTX", "does not know the operand %clock"),
    ],
)
def test_faults_in_a_kernel(body, status, words, device):
    with pytest.raises(GpuError, match=status):
        run_snippet(body, NUMBERS, threads=64)
    assert words in device.faults[0]


def test_ptx_for_a_later_gpu():
    with pytest.raises(GpuError, match="INVALID_PTX"):
        run_snippet("", NUMBERS, target=120)


def test_a_launch_is_counted(device):
    body = "setp.lt.s32 %p0, %thread, 32; @%p0 bra SKIP; ld.shared.v2.b32 {%r0, %r1}, [%tile]; SKIP: bar.sync 0;"
    with device.counting() as launches:
        run_snippet("", np.tile(NUMBERS, 3), threads=64)
        run_snippet(body, np.tile(NUMBERS, 3), threads=64)
    assert launches == [("snippet", 3, 64, 19, 6 * 19, 0), ("snippet", 3, 64, 23, 3 * (22 + 23), 1)]


def test_fresh_memory_is_poisoned_and_a_copy_needs_a_wait():
    with driver.gpu().current():
        stream, buffer, pinned = driver.Stream(), driver.Buffer(8), driver.pinned_bytes(8)
        pinned[:] = 0
        stream.download(buffer.address, pinned)
        assert set(pinned) == {0}
        stream.wait()
        assert set(pinned) == {0x5A}
        with pytest.raises(GpuError, match="INVALID_VALUE"):
            stream.upload(pinned, buffer.address + 1)


def test_a_context_is_current_only_in_its_own_thread(device):
    with driver.gpu().current(), ThreadPoolExecutor(1) as pool, pytest.raises(GpuError, match="INVALID_CONTEXT"):
        pool.submit(driver.Stream).result()
    assert device.faults == ["cuStreamCreate: The thread has no current context."]


@pytest.mark.parametrize("action", ["Waiting", "Allocating"])
def test_what_capture_forbids(action, device):
    with driver.gpu().current():
        stream = driver.Stream()
        with pytest.raises(GpuError, match="STREAM_CAPTURE"):
            driver.Graph(stream, stream.wait if action == "Waiting" else lambda: driver.Buffer(8))
    assert action in device.faults[0]


def test_a_buffer_may_be_collected_during_capture_but_not_replayed(device):
    with driver.gpu().current():
        stream, buffers, pinned = driver.Stream(), [driver.Buffer(8)], driver.pinned_bytes(8)
        graph = driver.Graph(stream, lambda: stream.upload(pinned, buffers[0].address) or buffers.clear())
        assert not device.faults
        graph.launch()
        with pytest.raises(GpuError, match="INVALID_VALUE"):
            stream.wait()
