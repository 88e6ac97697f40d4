"""The operator on a GPU, beside torchvision on the same card and one read of the scores."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.peers import Peer
from benchmarks.subjects import Subject
from benchmarks.timing import heading, race, row
from benchmarks.workloads import IOU, Workload, site_anchors, workloads
from boxwright.plugins import Level, detection_output, retinanet_detection_output
from boxwright.plugins.cuda import driver
from boxwright.plugins.cuda.program import LoadedKernels
from boxwright.runtime.gpu.pipeline import compile_resize
from boxwright.runtime.preprocess import place


def run(subject: Subject) -> None:
    if reason := driver.why_no_gpu():
        print(f"\nThe operator on a GPU is unmeasured, as {reason}.")
        return
    columns = ["model", "scores", "batch", "graph replay", "plain call", "peer", "one read"]
    columns += ["peer / plain call", "replay / read"]
    heading(f"The operator on the {driver.gpu().name}, in microseconds, from float16 heads", columns)
    others = []
    for workload in workloads(subject):
        for batch in (1, 32):
            _measure(workload, batch)
        if workload.model == "RetinaNet 640":
            others.append((f"{workload.model}, as rows", workload.scores, _operator_time(_as_rows(workload))))
            others.append(("`retinanet_detection_output`, a plain call", workload.scores, _paddle_call_time(workload)))
        if workload.model == "YOLOv3 416":
            agnostic = replace(workload, spec=replace(workload.spec, class_agnostic=True))
            others.append((f"{workload.model}, class-agnostic", workload.scores, _operator_time(agnostic)))
            if workload.scores == "sparse":
                others.append((f"{workload.model}, and resizing 1080p", workload.scores, _with_resize_time(workload)))
    heading("Other settings at batch 1, in microseconds", ["setting", "scores", "time"])
    for cells in others:
        row(*cells)


def _measure(workload: Workload, batch: int) -> None:
    peer, inputs = Peer(workload, "cuda"), _batches(workload, batch)
    arranged, calls = [peer.prepare(heads) for heads in inputs], _calls(workload, inputs)
    scores = [torch.cat([head.flatten() for head in workload.spec.split_heads(heads)[1]]) for heads in inputs]
    replay, floor = _replay_time(calls), _replay_time([values.max for values in scores])
    times = race(
        {
            "ours": lambda turn: (calls[turn % len(calls)](), torch.cuda.synchronize()),
            "peer": lambda turn: (peer(arranged[turn % len(calls)]), torch.cuda.synchronize()),
        },
        rounds=3,
    )
    ours, theirs = 1000 * times["ours"], 1000 * times["peer"]
    row(workload.model, workload.scores, batch, replay, ours, theirs, floor, theirs / ours, replay / floor)


def _batches(workload: Workload, batch: int) -> list[list[torch.Tensor]]:
    images = [[torch.from_numpy(head).cuda().half() for head in image] for image in workload.images]
    return list(replace(workload, images=images).batches(batch, torch.stack))


def _calls(workload: Workload, inputs: list[list[torch.Tensor]]) -> list[Callable[[], object]]:
    """A call of the operator for each batch, once the first is seen to give the CPU's scores."""
    arrays = (workload.anchors, workload.sizes(len(inputs[0][0])), workload.thresholds)
    others = [torch.tensor(array).cuda() for array in arrays]
    calls = [partial(detection_output, workload.spec, heads, *others) for heads in inputs]
    torch.testing.assert_close(calls[0]().scores, calls[0](backend="cpu").scores)
    return calls


def _operator_time(workload: Workload) -> float:
    return _replay_time(_calls(workload, _batches(workload, 1)))


def _as_rows(workload: Workload) -> Workload:
    """The same heads as `retinanet_detection_output` takes them, with a row for each site."""
    spec = replace(workload.spec, levels=tuple(Level(1, 1, level.sites) for level in workload.spec.levels))
    images = [[head.transpose(1, 2, 0).reshape(-1, 1, 1) for head in image] for image in workload.images]
    return replace(
        workload, spec=spec, anchors=np.concatenate(site_anchors(workload.spec, workload.anchors)), images=images
    )


def _paddle_call_time(workload: Workload) -> float:
    """It waits for the GPU to learn how many rows there are, so no graph can hold it."""
    peer = Peer(workload, "cuda")
    inputs = [
        (rows[0::2], [logits.sigmoid() for logits in rows[1::2]]) for rows in map(peer.prepare, _batches(workload, 1))
    ]
    anchors = [torch.tensor(level).cuda() for level in site_anchors(workload.spec, workload.anchors)]
    im_info = torch.tensor([[*workload.spec.input_size, 1.0]]).cuda()

    def call(turn: int) -> None:
        retinanet_detection_output(*inputs[turn % len(inputs)], anchors, im_info, workload.threshold, nms_threshold=IOU)
        torch.cuda.synchronize()

    return 1000 * race({"ours": call})["ours"]


def _with_resize_time(workload: Workload) -> float:
    card = workload.card
    kernel = LoadedKernels([compile_resize(card, driver.gpu().sm)])
    images = torch.empty(*card.size, 3, dtype=torch.uint8, device="cuda")

    def both(frame: torch.Tensor, table: torch.Tensor, operator: Callable[[], object]) -> None:
        kernel.launch(1, ((table.data_ptr(), images.data_ptr()),), torch.cuda.current_stream().cuda_stream)
        operator()

    calls = []
    for operator in _calls(workload, _batches(workload, 1)):
        frame = torch.randint(256, (1080, 1920, 3), dtype=torch.uint8, device="cuda")
        table = torch.tensor([frame.data_ptr(), 1080, 1920, *frame.stride(), *place(card, 1080, 1920)]).cuda()
        calls.append(partial(both, frame, table, operator))
    return _replay_time(calls)


def _replay_time(calls: list[Callable[[], object]]) -> float:
    """Median microseconds a call, by device events around a graph that holds all of `calls` in a row."""
    calls[0]()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    for _ in range(21):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(calls))
    return statistics.median(times)
