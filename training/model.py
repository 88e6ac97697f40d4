"""A PyTorch network with its model card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from boxwright.errors import expect
from boxwright.runtime import ModelCard


class Network(nn.Module):
    """Maps normalised `[N, 3, H, W]` images to the operator's heads.

    Attributes:
        architecture: JSON from which `sources.FAMILIES` builds the network again. It has the key `family`.
        card: the model card of the network as it was built.
    """

    architecture: dict[str, Any]
    card: ModelCard

    @property
    def head_blocks(self) -> Sequence[Any]:
        """For each level, the module whose `conv` writes its head."""
        raise NotImplementedError


class Normalise(nn.Module):
    """From the runtime's uint8 `[N, H, W, 3]` to a network's input."""

    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(card.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.permute(0, 3, 1, 2).float() - self.mean) / self.std


@dataclass(frozen=True)
class Model:
    network: Network
    card: ModelCard

    def resized(self, size: tuple[int, int]) -> "Model":
        """The same network for another input height and width. Anchors keep their size in pixels."""
        levels = self.card.operator.levels
        step = int(max(level.stride for level in levels))
        expect(
            all(side > 0 and side % step == 0 for side in size), "size", f"multiples of {step}", f"{size[0]}x{size[1]}"
        )
        grids = [replace(lv, height=size[0] // int(lv.stride), width=size[1] // int(lv.stride)) for lv in levels]
        return Model(self.network, self.card.with_operator(input_size=size, levels=tuple(grids)))


def anchor_sizes(card: ModelCard) -> Sequence[NDArray[np.float32]]:
    """Each level's `[anchors, 2]` widths and heights."""
    return np.split(card.anchor_table[:, 2:] - card.anchor_table[:, :2], card.operator.first_anchors[1:])
