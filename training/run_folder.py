"""A training run's folder, and the record that lets the run go on after a kill."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from boxwright.datasets import Dataset
from boxwright.errors import InputError, expect
from boxwright.files import write_atomically
from boxwright.training.checkpoint import Checkpoint, read_checkpoint, save_checkpoint
from boxwright.training.model import Model
from boxwright.training.settings import TrainSettings


@dataclass
class Record:
    """How far a run has come."""

    settings: TrainSettings
    data: str  # see `fingerprint`
    step: int = 0
    seconds: float = 0.0
    validations: list[dict[str, Any]] = field(default_factory=list)
    losses: list[list[float]] = field(default_factory=list)  # per epoch: steps, and sums of box, obj and cls
    scaler: dict[str, Any] = field(default_factory=dict)

    @property
    def best(self) -> dict[str, Any] | None:
        """The validation of best.safetensors: the highest sum of the two mAPs, and the latest on a tie."""
        return max(reversed(self.validations), key=lambda scores: scores["map50"] + scores["map"], default=None)


def fingerprint(dataset: Dataset) -> str:
    """A digest of the classes and labels that does not depend on where the data lies."""
    digest = hashlib.sha256(json.dumps(dataset.classes).encode())
    for sample in dataset.samples:
        digest.update(sample.table.tobytes())
    return digest.hexdigest()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.best, self.last = path, path / "best.safetensors", path / "last.safetensors"

    def claim(self, resume: bool, overwrite: bool) -> tuple[Record, Checkpoint] | None:
        """The run to go on with, or None to start one. It refuses to replace a run unasked."""
        expect(not (resume and overwrite), "options", "--resume or --overwrite", "both")
        if overwrite or not (self.last.exists() or self.best.exists()):
            return None
        if not resume or not self.last.exists():
            raise InputError(f"{self.path} already holds a run: choose another folder, or add --resume or --overwrite.")
        checkpoint = read_checkpoint(self.last)
        try:
            state = dict(checkpoint.state or {})
            state["settings"] = TrainSettings(**state["settings"])
            return Record(**state), checkpoint
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{self.last} holds no training state to resume: add --overwrite to start again."
            ) from error

    def save(self, model: Model, record: Record, tensors: Mapping[str, Tensor]) -> None:
        save_checkpoint(self.last, model, asdict(record), tensors)
        if not record.validations:  # So that the folder never mixes this run with one that it overwrites.
            for name in (self.best.name, "curves.png", "precision_recall.png", "predictions.jpg"):
                (self.path / name).unlink(missing_ok=True)
        results = {"settings": asdict(record.settings), "best": record.best, "validations": record.validations}
        write_atomically({self.path / "results.json": json.dumps(results, indent=1).encode()})
