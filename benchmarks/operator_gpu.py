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
