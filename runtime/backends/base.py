"""What every back end offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from boxwright.errors import expect
from boxwright.files import StrPath
from boxwright.plugins.spec import Outputs
from boxwright.runtime.card import ModelCard
from boxwright.runtime.images import Pixels

Device = Literal["auto", "cpu", "cuda"]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model. `Detector` describes each field."""

    device: Device = "auto"
    threads: int | None = None
    weights: StrPath | None = None
    names: StrPath | None = None

    def __post_init__(self) -> None:
        expect(self.device in get_args(Device), "device", f"one of {get_args(Device)}", repr(self.device))
        threads = self.threads
        expect(threads is None or (isinstance(threads, Integral) and threads > 0), "threads", "1 or more", threads)


class Stages(NamedTuple):
    """What a model computes on the way to its boxes. A stage is None where the back end cannot show it."""

    network_input: Floats | None  # normalised, [N, 3, H, W]
    heads: list[NDArray[Any]] | None
    outputs: Outputs


class Backend(ABC):
    """Runs a model from its preprocessed input to its boxes."""

    card: ModelCard
    description: str
    max_batch: int

    @abstractmethod
    def run(self, images: Pixels, image_sizes: Floats, thresholds: Floats) -> Outputs:
        """The model's outputs for up to `max_batch` images."""

    @abstractmethod
    def stages(self, images: Pixels, image_sizes: Floats, thresholds: Floats) -> Stages:
        """As `run`, with the stages that parity compares."""

    def adopt_export_choices(self, other: ModelCard) -> None:  # noqa: B027 (an exported model has made its own)
        """Take from `other` the settings that are chosen at export, where they are still open."""
