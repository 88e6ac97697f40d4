"""`boxwright doctor`."""

import json
import platform
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from boxwright.cli.skipped import Skipped
from boxwright.plugins.cuda import driver

MODULES = ("numba", "onnx", "onnxruntime", "triton", "cuda.bindings", "cuda.core", "tensorrt", "tensorrt_rtx")
TRAINING = ("torch", "torchvision", "onnxscript", "onnx_graphsurgeon", "safetensors", "timm", "matplotlib")


def run(arguments: Namespace, skipped: Skipped) -> int:
    modules, broken = {}, {}
    for name in (*MODULES, *TRAINING):
        try:
            modules[name] = import_module(name)
        except Exception as error:  # A broken install raises anything.
            if not (isinstance(error, ModuleNotFoundError) and name.startswith(error.name or "")):
                broken[name] = " ".join(str(error).split())
    no_gpu = driver.why_no_gpu()
    gpu = None if no_gpu else f"{driver.gpu().name}, compute capability {driver.gpu().sm / 10:.1f}"
    versions = {name: str(modules[name].__version__) if name in modules else None for name in (*MODULES, *TRAINING)}
    jobs = _jobs(modules, no_gpu)
    if arguments.json:
        print(
            json.dumps(
                {"python": platform.python_version(), "gpu": gpu, "packages": versions, "broken": broken, "jobs": jobs}
            )
        )
        return 0
    print(f"{'Python':18} {platform.python_version()} on {platform.machine()}\n{'GPU':18} {gpu or f'none: {no_gpu}'}")
    for name, version in versions.items():
        print(f"{name:18} {version or (f'fails to load: {broken[name]}' if name in broken else 'not installed')}")
    print()
    for job, needs in jobs.items():
        print(f"{'no ' if needs else 'yes'}  {job}{': needs ' * bool(needs)}{' and '.join(needs)}")
    return 0


def _jobs(modules: dict[str, Any], no_gpu: str | None) -> dict[str, list[str]]:
    """For each job, what it still needs."""

    def install(extra: str, *names: str) -> list[str]:
        return [] if set(names) <= modules.keys() else [f"`pip install '.[{extra}]'`"]

    jetson = Path("/etc/nv_tegra_release").exists()
    gpu, extra = ["an NVIDIA GPU"] * bool(no_gpu), "jetson" if jetson else "gpu"
    tensorrt = install(extra, "triton", "cuda.bindings", *["tensorrt"] * (not jetson))
    if jetson and "tensorrt" not in modules:
        tensorrt.append("JetPack's TensorRT (make the environment with --system-site-packages)")
    rtx = install("rtx", "tensorrt_rtx", "triton", "cuda.bindings")
    provider = "onnxruntime" in modules and "CUDAExecutionProvider" in modules["onnxruntime"].get_available_providers()
    return {
        "train, export, and run checkpoints": install("train", *TRAINING),
        "run ONNX files on the CPU": install("cpu", "onnxruntime"),
        "run ONNX files on a GPU": gpu
        + install("gpu", "triton", "cuda.bindings", *["onnxruntime-gpu"] * (not provider)),
        "build and run plugin, split and portable engines with TensorRT": gpu + tensorrt,
        "build split and portable engines with TensorRT-RTX": rtx,
        "run TensorRT-RTX engines": gpu + rtx,
    }
