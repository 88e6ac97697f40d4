"""The report that users attach to an issue, with small commands in place of its steps."""

import sys
from pathlib import Path

import pytest

from benchmarks.gpu_report import ROOT, SANITIZED_TESTS, Step, write_report


def step(title, code):
    return Step(title, [sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("broken", "verdict"),
    [
        (step("Second", "raise SystemExit(3)"), "failed with status 3"),
        (Step("Second", ["/no/such/sanitizer"]), "not run: sanitizer is not installed"),
    ],
)
def test_a_step_that_does_not_pass_fails_the_report_and_stops_no_other(broken, verdict, tmp_path):
    assert not write_report(tmp_path / "r.md", "a GPU", [step("First", "pass"), broken, step("Last", "print('end')")])
    text = (tmp_path / "r.md").read_text()
    assert f"| Second | {verdict}" in text and "| Last | passed" in text and "\n    end\n" in text


def test_output_is_shortened_stays_text_and_names_no_folder_of_the_user(tmp_path):
    lines = [f"{ROOT}/tests/a.py", f"{Path.home()}/b.py", "# heading", *map(str, range(1000))]
    assert write_report(tmp_path / "r.md", "a GPU", [step("Only", f"print(*{lines}, sep='\\n')")])
    text = (tmp_path / "r.md").read_text()
    assert "    tests/a.py\n    ~/b.py\n    # heading\n" in text
    assert "[603 lines are left out]" in text and text.endswith("    999\n")


def test_the_sanitized_tests_exist():
    assert all((ROOT / name).is_file() for name in SANITIZED_TESTS)
