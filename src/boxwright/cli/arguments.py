"""Every command's arguments. An option that is not given is None, and the library's default applies."""

import argparse
from typing import Any, NoReturn

from boxwright.cli.terminal import one_line

MODEL = "a checkpoint, Darknet cfg, ONNX file or engine"
DATA = "a folder, COCO JSON or data.yaml"


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the named options that the user gave."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    try:
        return int(height), int(width or height)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected N or HxW, such as 416 or 384x640, got {text!r}") from None


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def words(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message may quote a file's name, as in "unrecognized arguments"."""
        super().error(one_line(message))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser("boxwright", description="Object detectors from PyTorch to TensorRT.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *shared: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        for option in shared:
            sub.add_argument(option, **SHARED[option])
        return sub.add_argument

    add = command("train", "train a detector on labelled images", "--size", "--device")
    add("data", metavar="DATA", help=DATA)
    add("-o", "--output", required=True, metavar="DIR", help="the run's folder, which gets best.safetensors")
    add(
        "--model",
        metavar="NAME|CFG",
        help="small (default), yolov3, yolov3-spp, yolov3-tiny, retinanet, timm/NAME or a Darknet cfg",
    )
    add("--weights", metavar="W", help="fine-tune from this checkpoint or these Darknet weights")
    add("--epochs", type=int, metavar="N", help="the budget in epochs (default 100)")
    add("--minutes", type=float, metavar="M", help="the budget in minutes")
    add("--batch", type=int, metavar="N", help="images a step, over all processes (default 8)")
    add("--learning-rate", type=float, metavar="R", help="the peak rate (default 0.004; 0.001 for timm and retinanet)")
    add("--arc", help="the loss: default, Fdefault, uBCE, uFBCE, uCE or uFCE")
    add("--box-loss", help="iou, giou (default), diou or ciou")
    add("--matching", help="all (default), best or darknet")
    add("--label-smoothing", type=float, metavar="E", help="from 0 (default) to 1")
    add("--keep-anchors", action="store_true", help="keep the model's anchors instead of fitting them to the data")
    add("--seed", type=int, metavar="N", help="default 0")
    add("--resume", action="store_true", help="go on with the run in DIR")
    add("--overwrite", action="store_true", help="replace the run in DIR")

    add = command(
        "export", "write a model as ONNX, with the detection-output node", "--weights", "--names", "--size", *FILTERS
    )
    add(
        "model", metavar="MODEL", help="a checkpoint, Darknet cfg, RetinaNet state dict or another detector's ONNX file"
    )
    add("-o", "--output", metavar="X.onnx", help="default: MODEL's name with .boxwright.onnx, in the current folder")
    add("--precision", choices=("fp32", "fp16", "int8"), help="default: fp32")
    add("--calibration", metavar="DATA", help="images to calibrate INT8 on, and to measure either lower precision on")
    add(
        "--max-map-loss", type=float, metavar="L", help="the budget with labels (default 0.002 for fp16, 0.01 for int8)"
    )
    add("--min-agreement", type=float, metavar="A", help="with the FP32 boxes (default 0.98 for fp16, 0.85 for int8)")
    add("--layout", choices=("yolov5", "yolov8"), help="of another detector's output, where that is unclear")
    add("--anchor-sizes", type=numbers, nargs=5, metavar="A,B,C", help="of a RetinaNet state dict, for each level")
    add("--aspect-ratios", type=numbers, metavar="A,B,C", help="of a RetinaNet state dict")
    add(
        "--nms-top-k", type=int, metavar="K", help="candidates that each level passes to NMS; -1 for all (default 1000)"
    )
    add("--keep-top-k", type=int, metavar="K", help="boxes kept per image; -1 for all (default 100)")
    add("--nms-eta", type=float, metavar="E", help="below 1, an IoU threshold above 0.5 shrinks by this per kept box")
    add("--exempt-last-level", action="store_true", default=None, help="no score threshold on the last level")

    add = command("engine", "build a TensorRT engine, and check it against its ONNX file where it can run")
    add("model", metavar="X.onnx")
    add("-o", "--output", required=True, metavar="X.engine")
    add(
        "--mode", choices=("plugin", "split", "portable"), help="default: plugin with TensorRT, split with TensorRT-RTX"
    )
    add("--max-batch", type=int, metavar="N", help="the most images in one run of the engine (default 8)")
    add("--workspace", dest="workspace_mb", type=int, metavar="MiB", help="the most scratch memory for a layer")
    add("--sm", type=int, metavar="N", help="build with TensorRT-RTX for this compute capability, such as 75")
    add("--data", metavar="DATA", help="images for the check (default: generated ones)")

    add = command("detect", "find objects in images and video", *LOADING, *THRESHOLDS, "--json")
    add("model", metavar="MODEL", help=MODEL)
    add("sources", nargs="+", metavar="SOURCE", help="an image, a video, a folder of them, or a camera's number")
    add("-o", "--output", metavar="DIR", help="write pictures and videos with the boxes drawn here")
    add("--jsonl", metavar="FILE", help="write one line of JSON for each image or frame")
    add("--coco", nargs=2, metavar=("FILE", "ANNOTATIONS"), help="write COCO results, with the ids of that COCO JSON")

    add = command("eval", "score a model by COCO mAP", *LOADING, *THRESHOLDS, "--split", "--json")
    add("model", metavar="MODEL", help=MODEL)
    add("data", metavar="DATA", help=DATA)

    add = command(
        "parity", "compare two models stage by stage", "--weights", "--device", *THRESHOLDS, "--split", "--json"
    )
    add("--names", metavar="FILE", help="class names for the reference, if the model was exported with --names")
    add("reference", metavar="REFERENCE", help=MODEL)
    add("model", metavar="MODEL", help=MODEL)
    add("data", metavar="DATA", help=f"{DATA}; the images need no labels")

    add = command("data", "count a data set's images, boxes and classes, and name its flaws", "--json")
    add("data", metavar="DATA", help=DATA)

    add = command("bench", "time a model: latency by stage, and throughput", *LOADING, *THRESHOLDS, "--json")
    add("model", metavar="MODEL", help=MODEL)
    add("--data", metavar="DATA", help="images to time it on (default: generated 1280x720 frames)")
    add("--seconds", type=float, default=3.0, metavar="S", help="how long to measure (default 3)")

    command("doctor", "say what is installed, what will work, and what to install for the rest", "--json")
    return parser


SHARED: dict[str, dict[str, Any]] = {
    "--weights": {"metavar": "W", "help": "a Darknet cfg's weights, if they are not beside it"},
    "--names": {"metavar": "FILE", "help": "class names, one a line"},
    "--device": {"choices": ("auto", "cpu", "cuda"), "help": "default: auto"},
    "--threads": {"type": int, "metavar": "N", "help": "CPU threads (default: one for each core that it may use)"},
    "--size": {"type": size, "metavar": "N|HxW", "help": "the network's input (default: the model's own)"},
    "--score-threshold": {
        "type": float,
        "metavar": "S",
        "help": "default: 0.25 in detect, 0.001 in eval, 0.05 in parity",
    },
    "--iou-threshold": {"type": float, "metavar": "T", "help": "for NMS (default 0.45)"},
    "--split": {
        "metavar": "NAME",
        "help": "train, val, test or all (default: the first that there is of val, test, all)",
    },
    "--classes": {"type": words, "metavar": "A,B", "help": "find only these classes, by name or label"},
    "--agnostic-nms": {"action": "store_true", "help": "let boxes of different classes suppress each other"},
    "--json": {"action": "store_true", "help": "print one JSON document"},
}
FILTERS = ("--classes", "--agnostic-nms")
LOADING = ("--weights", "--names", "--device", "--threads", *FILTERS)
THRESHOLDS = ("--score-threshold", "--iou-threshold")
DETECTOR_OPTIONS = tuple(option[2:].replace("-", "_") for option in (*LOADING, *THRESHOLDS))
