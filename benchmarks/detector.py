"""`Detector` from image array to boxes, beside OpenCV 4's DNN module on the same Darknet weights."""

import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from benchmarks.subjects import Subject
from benchmarks.timing import heading, race, row
from boxwright import Detector
from boxwright.export import export_onnx
from boxwright.runtime.onnx_file import OnnxFile
from boxwright.runtime.preprocess import preprocess


def run(subject: Subject) -> None:
    if not subject.opencv_python:
        print("\nDetector is not timed, as its peer needs --opencv-python: `make bench` sets that up.")
        return
    model = subject.scratch / "model.onnx"
    card = export_onnx(subject.cfg, model)
    columns = [
        "frame",
        "threads",
        "Detector",
        "OpenCV DNN",
        "network alone",
        "OpenCV / Detector",
        "% outside the network",
    ]
    heading(f"Detector on the CPU, in ms: {subject.cfg.stem} at {card.size[0]}x{card.size[1]}", columns)
    for size in ((640, 480), (1920, 1080)):
        np.save(subject.scratch / "frames.npy", [cv2.resize(image, size) for image in subject.images[:32]])
        for threads in (1, 2):
            times = _measure(subject, model, subject.scratch / "frames.npy", threads)
            ours, theirs, network = times.values()
            row(f"{size[0]}x{size[1]}", threads, ours, theirs, network, theirs / ours, 100 * (1 - network / ours))


def _measure(subject: Subject, model: Path, frames_path: Path, threads: int) -> dict[str, float]:
    cv2.setNumThreads(threads)
    frames, detector, file = np.load(frames_path), Detector(model, threads=threads, device="cpu"), OnnxFile.read(model)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    network = onnxruntime.InferenceSession(
        file.up_to(file.heads).SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    feeds = [{"images": preprocess(file.card, [frame])[0]} for frame in frames]
    script, weights = Path(__file__).with_name("opencv_peer.py"), subject.cfg.with_suffix(".weights")
    command = [subject.opencv_python, script, subject.cfg, weights, frames_path, *file.card.size, threads]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def ask_peer(turn: int) -> int:
            print(turn % len(frames), file=peer.stdin, flush=True)
            return int(peer.stdout.readline())

        return race(
            {
                "ours": lambda turn: detector(frames[turn % len(frames)]),
                "peer": ask_peer,
                "network": lambda turn: network.run(None, feeds[turn % len(frames)]),
            }
        )
