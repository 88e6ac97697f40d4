"""The operator on a GPU, beside torchvision on the same card and one read of the scores."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.peers import Peer
from benchmarks.subjects import Subject
from benchmarks.timing import heading, race, row
from benchmarks.workloads import Workload, workloads
from boxwright.plugins import detection_output
from boxwright.plugins.cuda import driver
from boxwright.plugins.cuda.plan import Plan
from boxwright.plugins.cuda.program import LoadedKernels
from boxwright.runtime import ModelCard
from boxwright.runtime.gpu.pipeline import compile_resize
from boxwright.runtime.preprocess import place


def run(subject: Subject) -> None:
    if reason := driver.why_no_gpu():
        print(f"\nThe operator on a GPU is unmeasured, as {reason}.")
        return
    columns = ["model", "scores", "batch", "graph replay", "plain call", "peer", "one read"]
    columns += ["peer / replay", "replay / read", "launches", "workspace, MB an image"]
    heading(f"The operator on the {driver.gpu().name}, in microseconds, from float16 heads", columns)
    for workload in workloads(subject):
        for batch in (1, 8, 32):
            _measure(workload, batch)
        if (workload.model, workload.scores) == ("YOLOv3 416", "sparse"):
            around = _around_the_network(workload)
    print(f"\nResizing a 1080p frame that is on the GPU, and the operator, take {around:.1f} us for YOLOv3 416.")


def _around_the_network(workload: Workload) -> float:
    card = ModelCard(tuple(map(str, range(80))), workload.spec, tuple(map(tuple, workload.anchors.tolist())))
    kernel, images = (
        LoadedKernels([compile_resize(card, driver.gpu().sm)]),
        torch.empty(*card.size, 3, dtype=torch.uint8).cuda(),
    )
    others = [torch.tensor(array).cuda() for array in (workload.anchors, workload.sizes(1), workload.thresholds)]

    def call(frame: torch.Tensor, table: torch.Tensor, heads: list[torch.Tensor]) -> None:
        kernel.launch(1, ((table.data_ptr(), images.data_ptr()),), torch.cuda.current_stream().cuda_stream)
        detection_output(workload.spec, heads, *others)

    calls = []
    for heads in workload.batches(1, 2):
        frame = torch.randint(256, (1080, 1920, 3), dtype=torch.uint8, device="cuda")
        table = torch.tensor([frame.data_ptr(), 1080, 1920, *frame.stride(), *place(card, 1080, 1920)]).cuda()
        calls.append(partial(call, frame, table, [torch.from_numpy(head).cuda().half() for head in heads]))
    return _replay_time(calls)


def _measure(workload: Workload, batch: int) -> None:
    spec, peer, plan = workload.spec, Peer(workload, "cuda"), Plan(workload.spec, True, True)
    inputs = [[torch.from_numpy(head).cuda().half() for head in heads] for heads in workload.batches(batch, 2)]
    arranged = [peer.prepare(heads) for heads in inputs]
    others = [torch.tensor(array).cuda() for array in (workload.anchors, workload.sizes(batch), workload.thresholds)]
    calls = [partial(detection_output, spec, heads, *others) for heads in inputs]
    scores = [torch.cat([head.flatten() for head in spec.split_heads(heads)[1]]) for heads in inputs]
    replay, floor = _replay_time(calls), _replay_time([values.max for values in scores])
    times = race(
        {
            "ours": lambda turn: (calls[turn % len(calls)](), torch.cuda.synchronize()),
            "peer": lambda turn: (peer(arranged[turn % len(calls)]), torch.cuda.synchronize()),
        }
    )
    ours, theirs = 1000 * times["ours"], 1000 * times["peer"]
    resources = len(plan.launches), plan.constants.workspace / 1e6
    row(
        workload.model, workload.scores, batch, replay, ours, theirs, floor, theirs / replay, replay / floor, *resources
    )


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
