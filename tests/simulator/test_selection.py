"""A run of the GPU tests never passes for want of a GPU, and says what it ran on."""

from tests import simulator
from tests.support import ENVIRONMENT, ROOT, python

ONE_TEST = ("-m", "pytest", "-p", "no:cacheprovider", "-m", "gpu", "tests/gpu/test_instructions.py", "-k", "popc")


def run_with_no_gpu(*options):
    environment = {name: value for name, value in ENVIRONMENT.items() if name != simulator.VARIABLE}
    return python(*ONE_TEST, *options, env={**environment, "CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT)


def test_the_gpu_tests_fail_without_a_gpu():
    result = run_with_no_gpu()
    assert result.returncode != 0 and "The GPU tests need a GPU" in result.stderr


def test_a_simulated_run_says_so():
    result = run_with_no_gpu("--simulate")
    assert "1 passed" in result.stdout and "ran on Boxwright's simulated device" in result.stdout, result.stdout
