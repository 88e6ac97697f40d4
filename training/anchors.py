"""Fitting anchors to a data set's boxes."""

import torch
from torch import Tensor

from boxwright.training.boxes import shape_iou

MOST_BOXES, RESTARTS, MOST_ROUNDS = 10_000, 5, 100


def fit_anchors(sizes: Tensor, count: int, seed: int = 0) -> tuple[Tensor, float]:
    """k-means over `[n, 2]` box sizes, with distance 1 - IoU.

    Returns `[count, 2]` anchors, smallest first, and the boxes' mean IoU with their best anchor.
    """
    generator = torch.Generator().manual_seed(seed)
    sizes = sizes.clamp(min=1)
    some = sizes[torch.randperm(len(sizes), generator=generator)[:MOST_BOXES]]
    anchors = max((_k_means(some, count, generator) for _ in range(RESTARTS)), key=lambda found: mean_iou(some, found))
    return anchors[anchors.prod(1).argsort(stable=True)], mean_iou(sizes, anchors)


def mean_iou(sizes: Tensor, anchors: Tensor) -> float:
    return float(shape_iou(sizes, anchors).amax(1).mean())


def _k_means(sizes: Tensor, count: int, generator: torch.Generator) -> Tensor:
    anchors = sizes[torch.randint(len(sizes), (1,), generator=generator)]
    while len(anchors) < count:  # The k-means++ start
        distance = 1 - shape_iou(sizes, anchors).amax(1)
        anchors = torch.cat([anchors, sizes[torch.multinomial(distance.square() + 1e-12, 1, generator=generator)]])
    for _ in range(MOST_ROUNDS):
        nearest = shape_iou(sizes, anchors).argmax(1)[:, None].expand(-1, 2)
        anchors, before = anchors.scatter_reduce(0, nearest, sizes, "mean", include_self=False), anchors
        if torch.allclose(anchors, before):
            break
    return anchors
