"""Which images `make export` calibrates on. A script that records its arguments stands in for the command."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

RECORDER = """
import json, sys
from pathlib import Path

command, arguments = sys.argv[1], sys.argv[2:]
Path("arguments.json").write_text(json.dumps(arguments))
output = Path(arguments[arguments.index("-o") + 1])
if "--refuse" in arguments:
    sys.exit(2)
output = output / "best.safetensors" if command == "train" else output
output.parent.mkdir(parents=True, exist_ok=True)
output.write_text(command)
"""


@pytest.fixture
def make(tmp_path):
    """Runs make in an empty project, and gives the last command's `--calibration`, or None."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    (tmp_path / "recorder.py").write_text(RECORDER)
    (tmp_path / "runs/shapes").mkdir(parents=True)
    (tmp_path / "runs/shapes/test.json").touch()
    shutil.copy(ROOT / "Makefile", tmp_path)

    def run(*words, status=0):
        command = ["make", "READY=", f"BOXWRIGHT={sys.executable} recorder.py", *words]
        result = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        arguments = json.loads((tmp_path / "arguments.json").read_text())
        return arguments[arguments.index("--calibration") + 1] if "--calibration" in arguments else None

    return run


def test_export_calibrates_on_what_the_model_was_trained_on(make, tmp_path):
    assert make("export", "PRECISION=int8") == str(tmp_path / "runs/shapes")
    make("train", "DATA=Ann's cells")
    make("train", "DATA=other", "ARGS=--refuse", status=2)
    assert make("export", "PRECISION=int8") == str(tmp_path / "Ann's cells")
    assert make("export", "PRECISION=fp16", "MODEL=runs/model/best.safetensors") == str(tmp_path / "Ann's cells")
    assert make("export", "PRECISION=int8", "DATA=given") == "given"
    assert make("export", "PRECISION=int8", "DATA=given", "CALIBRATION=chosen") == "chosen"
    assert make("export") is None


def test_export_does_not_guess_for_a_model_that_make_did_not_train(make, tmp_path):
    assert make("export", "PRECISION=int8", "MODEL=theirs.cfg") is None
    make("train")
    os.utime(tmp_path / "runs/model/best.safetensors.data", (0, 0))  # The checkpoint has been replaced since.
    assert make("export", "PRECISION=int8") is None
