"""The result of a parity check."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

HUGE = float(np.finfo(np.float32).max)  # stands for a difference that is not finite, which JSON cannot hold


@dataclass
class Stage:
    """One stage's result over all images."""

    name: str
    compared: bool = False  # A portable engine shows no heads.
    largest_difference: float = 0.0
    problem: str | None = None  # the first mismatch

    def fail(self, problem: str) -> None:
        self.compared, self.problem = True, self.problem or problem

    def measure(self, expected: Any, got: Any, tolerance: float, image: str, overall: bool = False) -> None:
        """Each value may differ by `tolerance` x (1 + its size), or with `overall`, their root mean squares may."""
        if expected.shape != got.shape:
            return self.fail(f"the reference has shape {list(expected.shape[1:])} and the model {list(got.shape[1:])}")
        expected = expected.astype(np.float64)
        difference = np.nan_to_num(np.abs(got - expected), nan=HUGE, posinf=HUGE)
        self.compared, self.largest_difference = True, max(self.largest_difference, float(difference.max()))
        sizes = [np.sqrt(np.square(values).mean()) if overall else np.abs(values) for values in (difference, expected)]
        if not (sizes[0] <= tolerance * (1 + sizes[1])).all():
            self.fail(f"values differ by up to {difference.max():.3g} on {image}")


@dataclass
class ParityReport:
    """It is true when the models agree."""

    stages: list[Stage]
    precision: str = "fp32"  # the lower of the two models', which sets the tolerances
    images: int = 0
    boxes: int = 0  # that both models found
    largest_score_difference: float = 0.0
    agreement: float | None = None  # in place of those two, for a portable engine below FP32
    close_calls: list[str] = field(default_factory=list)  # boxes of only one model, which a threshold or a tie explains

    @property
    def first_mismatch(self) -> str | None:
        """`input`, `head 0` and so on, `boxes`, or None."""
        return next((stage.name for stage in self.stages if stage.problem), None)

    @property
    def passed(self) -> bool:
        return self.first_mismatch is None

    def __bool__(self) -> bool:
        return self.passed

    def to_record(self) -> dict[str, Any]:
        return {"passed": self.passed, "first_mismatch": self.first_mismatch, **asdict(self)}

    def __str__(self) -> str:
        lines = []
        for stage in self.stages:
            result = f"same, within {stage.largest_difference:.2g}" if stage.compared else "not shown by both models"
            lines.append(f"{stage.name:8} {f'DIFFERS: {stage.problem}' if stage.problem else result}")
        if not self.passed:
            return "\n".join([*lines, f"Parity failed: the first stage that differs is {self.first_mismatch}."])
        lines += [f"close call: {call}" for call in self.close_calls]
        if not self.boxes:
            lines.append("The models share no box, so the last stage shows little: lower --score-threshold.")
        scores = f", with scores within {self.largest_score_difference:.2g}" if self.boxes else ""
        if self.agreement is not None:
            lines[len(self.stages) - 1], scores = f"boxes    agreement {self.agreement:.3f}", ""
        return "\n".join(
            [
                *lines,
                f"Parity passed at {self.precision} tolerances on {self.images} images and {self.boxes} boxes{scores}.",
            ]
        )
