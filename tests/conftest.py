import os

import pytest
from hypothesis import settings

from boxwright.plugins.cuda import driver

# Triton reads this when it is first imported.
if driver.why_no_gpu():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores between them.
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("deep", deadline=None, database=None, max_examples=3000)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := driver.why_no_gpu()):
        pytest.skip(f"needs a GPU, and {reason}")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from boxwright.datasets.shapes import write_shapes

    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, {"train": 160, "val": 16, "test": 12})
    return folder


@pytest.fixture(scope="session")
def checkpoint(shapes, tmp_path_factory):
    """A model that has learnt the shapes."""
    from boxwright.datasets import read_dataset
    from boxwright.training.settings import TrainSettings
    from boxwright.training.trainer import train

    folder = tmp_path_factory.mktemp("run")
    train(read_dataset(shapes), folder, TrainSettings(size=(128, 128), epochs=16))
    return folder / "best.safetensors"


@pytest.fixture(scope="session")
def exported(checkpoint):
    from boxwright.export import export_onnx

    export_onnx(checkpoint, checkpoint.with_name("model.onnx"))
    return checkpoint.with_name("model.onnx")


@pytest.fixture(scope="session")
def pictures(shapes):
    return sorted((shapes / "test").glob("*.jpg"))


@pytest.fixture(scope="session")
def fastest(tmp_path_factory):
    """yolo-fastest-1.1, exported."""
    from boxwright.export import export_onnx
    from tests.support import shared

    path = tmp_path_factory.mktemp("fastest") / "model.onnx"
    export_onnx(shared("data/darknet/yolo-fastest-1.1.cfg"), path)
    return path


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, standard output and standard error."""
    from boxwright.cli import main

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
