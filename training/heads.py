"""Giving a YOLO network heads for other classes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from boxwright.runtime import ModelCard
from boxwright.training.arcs import Arc
from boxwright.training.model import Network

# Its sigmoid is 1 in float32. With one class, the score is objectness alone, and this keeps that in the weights.
CERTAIN = 20.0


def resize_heads(network: Network, card: ModelCard) -> None:
    """Replace each head's convolution with a fresh one of the width that `card` needs."""
    for block, (channels, _, _) in zip(network.head_blocks, card.operator.head_shapes, strict=True):
        old = block.conv
        block.conv = nn.Conv2d(old.in_channels, channels, old.kernel_size, old.stride, old.padding, old.dilation)


@torch.no_grad()
def retarget(network: Network, card: ModelCard, classes: Sequence[str], arc: Arc, trained: bool) -> ModelCard:
    """Make `network`, which `card` describes, predict `classes` under `arc`, and return its new card.

    A `trained` head keeps its box channels and, if the scoring stays, its objectness and its classes of the same name.
    """
    spec = replace(card.operator, classes=len(classes), scoring=arc.scoring, spare_channels=arc.spare_channels)
    rows = {row: row for row in range(4)} if trained else {}
    if trained and arc.scoring == card.operator.scoring:
        rows[4] = 4
        if len(card.classes) > 1 or len(classes) == 1:  # A lone class's channel was never trained.
            rows.update(
                {5 + new: 5 + card.classes.index(name) for new, name in enumerate(classes) if name in card.classes}
            )
    before, card = [block.conv for block in network.head_blocks], replace(card, classes=tuple(classes), operator=spec)
    resize_heads(network, card)
    for old, block, level in zip(before, network.head_blocks, spec.levels, strict=True):
        new = block.conv
        weight, bias = new.weight.unflatten(0, (level.anchors, -1)), new.bias.view(level.anchors, -1)
        bias[:, 4] += arc.objectness_bias - bias[:, 4].mean()
        bias[:, 5:] += arc.class_bias - bias[:, 5:].mean()
        if rows:
            weight[:, list(rows)] = old.weight.unflatten(0, (level.anchors, -1))[:, list(rows.values())]
            bias[:, list(rows)] = old.bias.view(level.anchors, -1)[:, list(rows.values())]
        if arc.scoring == "objectness" and len(classes) == 1:
            weight[:, 5], bias[:, 5] = 0, CERTAIN
    return card
