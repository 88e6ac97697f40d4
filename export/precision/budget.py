"""What a lower precision may cost, and what it does."""

from dataclasses import dataclass, replace

from boxwright.errors import BoxwrightError, expect


class OverBudgetError(BoxwrightError):
    """A precision costs a model more than its budget."""


@dataclass(frozen=True)
class Budget:
    map_loss: float  # in mAP@[.5:.95], where there are labels
    agreement: float  # the least. It is far steadier than mAP on a few images, so it holds with labels too.

    def __post_init__(self) -> None:
        expect(0 <= self.map_loss <= 1, "max_map_loss", "a number from 0 to 1", self.map_loss)
        expect(0 < self.agreement <= 1, "min_agreement", "a number above 0, up to 1", self.agreement)

    def changed(self, **limits: float | None) -> "Budget":
        """None keeps a limit as it is."""
        return replace(self, **{name: value for name, value in limits.items() if value is not None})


BUDGETS = {"fp32": Budget(0, 1), "fp16": Budget(0.002, 0.98), "int8": Budget(0.01, 0.85)}


@dataclass(frozen=True)
class Cost:
    """What a precision costs against FP32, on the calibration images."""

    agreement: float
    map_loss: float | None

    def within(self, budget: Budget) -> bool:
        return self.agreement >= budget.agreement and (self.map_loss or 0) <= budget.map_loss

    def __str__(self) -> str:
        loss = "" if self.map_loss is None else f", and mAP@[.5:.95] changes by {-self.map_loss:+.4f}"
        return f"agreement with the FP32 boxes is {self.agreement:.3f}{loss}"
