"""Box overlaps for training, in continuous coordinates."""

import math
from typing import Literal

import torch
from torch import Tensor

IouKind = Literal["iou", "giou", "diou", "ciou"]
TINY = 1e-16


def corners(boxes: Tensor) -> Tensor:
    """`[..., 4]` centres and sizes as xyxy."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


def shape_iou(sizes: Tensor, others: Tensor) -> Tensor:
    """`[n, m]` IoU of `[n, 2]` sizes with `[m, 2]` sizes that share their centre."""
    shared = _area(torch.minimum(sizes[:, None], others))
    return shared / (_area(sizes)[:, None] + _area(others) - shared)


def box_iou(first: Tensor, second: Tensor, kind: IouKind = "iou") -> Tensor:
    """IoU, GIoU, DIoU or CIoU of xyxy boxes, pair by pair, with broadcasting. Finite for empty and equal boxes."""
    low, high, other_low, other_high = first[..., :2], first[..., 2:], second[..., :2], second[..., 2:]
    size, other_size = high - low, other_high - other_low
    shared = _area((torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0))
    union = _area(size) + TINY + _area(other_size) - shared
    iou = shared / union
    if kind == "iou":
        return iou
    hull = torch.maximum(high, other_high) - torch.minimum(low, other_low)
    if kind == "giou":
        return iou - (_area(hull) + TINY - union) / (_area(hull) + TINY)
    diou = iou - (other_low + other_high - low - high).square().sum(-1) / 4 / (hull.square().sum(-1) + TINY)
    if kind == "diou":
        return diou
    misshape = (4 / math.pi**2) * (_angle(other_size) - _angle(size)).square()
    return diou - (misshape / (1 - iou + misshape).clamp(min=TINY)).detach() * misshape


def _area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]


def _angle(sizes: Tensor) -> Tensor:
    return torch.atan2(sizes[..., 0], sizes[..., 1] + TINY)
