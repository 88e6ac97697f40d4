"""The operator on a CPU, beside torchvision and one read of the scores."""

import numpy as np
import torch

from benchmarks.peers import Peer
from benchmarks.subjects import Subject
from benchmarks.timing import heading, race, row
from benchmarks.workloads import IOU, Workload, site_anchors, workloads
from boxwright.plugins import detection_output, retinanet_detection_output
from boxwright.plugins.cpu.operator import CORES


def run(subject: Subject) -> None:
    columns = ["model", "scores", "batch", "threads", "ours", "peer", "one read", "peer / ours", "ours / read"]
    heading("The operator on the CPU, in ms, from float32 heads", columns)
    for workload in workloads(subject):
        for batch in (1, 8, 32):
            _measure(workload, batch)


def _measure(workload: Workload, batch: int) -> None:
    threads = min(batch, CORES)
    torch.set_num_threads(threads)
    spec, peer, inputs = workload.spec, Peer(workload, "cpu"), list(workload.batches(batch))
    tensors = [[torch.from_numpy(head) for head in heads] for heads in inputs]
    arranged = [peer.prepare(heads) for heads in tensors]
    others = (workload.anchors, workload.sizes(batch), workload.thresholds)
    ours = detection_output(spec, inputs[0], *others)
    np.testing.assert_allclose(ours.scores[0, : ours.counts[0]], peer(arranged[0])[0], rtol=1e-5)

    def read(turn: int) -> object:
        """The faster library on one thread is NumPy, and only torch uses several."""
        return [head.max() for head in spec.split_heads((inputs if threads == 1 else tensors)[turn % len(inputs)])[1]]

    rivals = {
        "detection_output": lambda turn: detection_output(spec, inputs[turn % len(inputs)], *others),
        "peer": lambda turn: peer(arranged[turn % len(inputs)]),
        "read": read,
    }
    if not spec.packed and batch == 1:
        levels = [([b.numpy() for b in rows[0::2]], [s.sigmoid().numpy() for s in rows[1::2]]) for rows in arranged]
        fixed = (
            site_anchors(spec, workload.anchors),
            np.array([[*spec.input_size, 1]], np.float32),
            workload.threshold,
        )
        rivals["Paddle API"] = lambda turn: retinanet_detection_output(
            *levels[turn % len(levels)], *fixed, nms_threshold=IOU
        )
    times = race(rivals)
    theirs, floor = times.pop("peer"), times.pop("read")
    for name, time in times.items():
        model = workload.model if name == "detection_output" else f"{workload.model}, {name}"
        row(model, workload.scores, batch, threads, time, theirs, floor, theirs / time, time / floor)
