"""The kernels on device memory. The tables in tests/plugins also run there when there is a GPU."""

import numpy as np
import pytest
import torch

from boxwright.plugins import Outputs, detection_output
from boxwright.plugins.cuda import driver
from boxwright.plugins.cuda.compiler import compile_plan
from boxwright.plugins.cuda.plan import Plan
from tests.plugins.cases import assert_exact, make_case
from tests.plugins.test_cuda import RETINANET, YOLO

pytestmark = pytest.mark.gpu


def to_gpu(case):
    return [torch.tensor(head).cuda() for head in case.heads], *(torch.tensor(array).cuda() for array in case[2:])


def to_host(outputs):
    return Outputs(*(output.cpu().numpy() for output in outputs))


@pytest.mark.parametrize("spec", [RETINANET, YOLO], ids=["retinanet", "yolo"])
@pytest.mark.parametrize("fill", ["normal", "ties", "crowded"])
def test_a_thousand_replays_give_the_same_bytes(spec, fill):
    """That a graph can capture the call also shows that it never waits for the host."""
    case = make_case(spec, batch=4, fill=fill, dtype=np.float16, iou=0.6)
    inputs = to_gpu(case)
    first = detection_output(spec, *inputs)
    assert_exact(case, to_host(first))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = detection_output(spec, *inputs)
    for _ in range(1000):
        for output in replayed:
            output.fill_(7)
        graph.replay()
        assert all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in zip(first, replayed, strict=True))


def test_heads_that_are_not_aligned():
    case = make_case(YOLO, dtype=np.float16)
    heads, *others = to_gpu(case)
    shifted = [torch.cat([head.new_zeros(1), head.flatten()])[1:].view(head.shape) for head in heads]
    assert_exact(case, to_host(detection_output(YOLO, shifted, *others)))


def test_the_plugins_enqueue():
    from tests.plugins.test_tensorrt_plugin import create, trt

    case = make_case(RETINANET, batch=3, dtype=np.float16, iou=0.6)
    heads, *others = to_gpu(case)
    program = compile_plan(Plan(RETINANET, True, True), driver.gpu().sm)
    plugin = create(RETINANET, program, "RUNTIME").attach_to_context(None)
    outputs = [torch.tensor(np.full(shape, 7, kind)).cuda() for shape, kind in RETINANET.output_layout(3)]
    workspace = torch.randint(256, (3 * program.workspace_bytes,), dtype=torch.uint8, device="cuda")
    groups, descriptions = ([*heads, *others], outputs), ([], [])
    for group, described in zip(groups, descriptions, strict=True):
        for tensor in group:
            described.append(trt.PluginTensorDesc())
            described[-1].dims = trt.Dims(list(tensor.shape))
    torch.cuda.synchronize()
    stream, addresses = torch.cuda.Stream(), [[tensor.data_ptr() for tensor in group] for group in groups]
    plugin.on_shape_change(*descriptions)
    plugin.enqueue(*descriptions, *addresses, workspace.data_ptr(), stream.cuda_stream)
    stream.synchronize()
    assert_exact(case, to_host(outputs))
