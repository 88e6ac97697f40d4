"""The launch plan: which kernels run, on what grids, with which constants and workspace.

Triton's interpreter and the CUDA driver both execute this plan, so tests without a GPU cover it too.
Every kernel takes the same arguments, all of them addresses, and the grid's second axis is the image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from boxwright.errors import expect
from boxwright.plugins.spec import FAR, OperatorSpec, starts

ALIGNMENT = 16  # Bytes. Heads and the workspace must start on a multiple, as kernels load that much at once.


class Constants(NamedTuple):
    """All that the kernels are compiled for. Tuples hold one entry a level."""

    classes: int
    first_class: int
    score_channels: int
    box_channels: int
    coding: str
    scoring: str
    frame: str
    clip: str
    input_height: int
    input_width: int
    extra: float
    max_log_size: float
    far: float
    eta: float
    cut_index: int
    class_agnostic: bool
    class_ranges: int  # How many ranges of classes pass the filter; 0 without one.
    class_edges: tuple[int, ...]  # the start and stop of each
    exempt_level: int
    exempt_cut: float
    most_kept: int
    rows: int
    half_boxes: bool
    half_scores: bool
    levels: int
    sites: int
    widths: tuple[int, ...]
    cells: tuple[int, ...]
    anchors: tuple[int, ...]
    x_strides: tuple[float, ...]
    y_strides: tuple[float, ...]
    scale_xys: tuple[float, ...]
    first_sites: tuple[int, ...]
    first_anchors: tuple[int, ...]
    quotas: tuple[int, ...]
    first_slots: tuple[int, ...]
    slots: int
    first_pooled: tuple[int, ...]
    # How the work is cut up
    first_tiles: tuple[int, ...]
    tiles: tuple[int, ...]
    tile_sites: tuple[int, ...]
    tile_classes: tuple[int, ...]
    select_block: int
    expand_sites: int
    expand_classes: int
    nms_block: int
    merge_block: int
    buckets: int
    # Byte offsets into one image's workspace, and its size
    site_keys: int
    site_stats: int
    site_boxes: int
    live_keys: int
    pooled_keys: int
    slot_keys: int
    nms_keys: int
    nms_state: int
    kept_keys: int
    kept_counts: int
    workspace: int


class Launch(NamedTuple):
    kernel: str
    programs: int  # per image
    warps: int


@dataclass(frozen=True)
class Tiling:
    """Block sizes, all powers of two. They change speed and never results."""

    scan_tile: int = 2048
    select_block: int = 4096
    nms_block: int = 1024
    merge_block: int = 128
    buckets: int = 8  # NMS programs per image, each with its share of the classes


@dataclass(frozen=True)
class Plan:
    """How one operator runs on a GPU, for heads of the given types."""

    spec: OperatorSpec
    half_boxes: bool = False
    half_scores: bool = False
    tiling: Tiling = Tiling()

    @cached_property
    def launches(self) -> tuple[Launch, ...]:
        c = self.constants
        merge = Launch("merge_buckets", c.buckets, 8)
        if not c.most_kept:
            return (merge,)
        return (
            Launch("scan_sites", sum(c.tiles), 1),
            Launch("select_candidates", c.levels, 16),
            Launch("suppress_bucket", c.buckets, 8),
            merge,
        )

    def _scan_tile(self, cells: int, row: int) -> tuple[int, int]:
        """Sites and classes that a warp loads at once. Its threads run along whichever is contiguous in memory."""
        tile = self.tiling.scan_tile
        if cells == 1:
            return min(tile // row, 256), row
        # Each thread makes 16-byte loads where the planes' alignment allows, and has all classes of its sites.
        # Objectness masks each site by itself, so there the loads are single.
        per_thread = (
            1 if self.spec.scoring in ("objectness", "product") else math.gcd(cells, 8 if self.half_scores else 4)
        )
        sites = min(32 * max(per_thread, 2), tile // 2)
        return sites, min(row, tile // sites, 16)

    @cached_property
    def constants(self) -> Constants:
        spec, tiling, levels = self.spec, self.tiling, self.spec.levels
        row = min(_power_of_two(spec.classes), 128, tiling.scan_tile // 2)
        tile_sites, tile_classes = zip(*(self._scan_tile(level.cells, row) for level in levels), strict=True)
        tiles = [math.ceil(level.sites / sites) for level, sites in zip(levels, tile_sites, strict=True)]
        pooled = [min(quota, level.sites) * spec.classes for quota, level in zip(spec.quotas, levels, strict=True)]
        slots, buckets = (
            sum(spec.quotas),
            min(tiling.buckets, 1 if spec.class_agnostic else _power_of_two(spec.classes)),
        )
        edges = tuple(np.flatnonzero(np.diff(spec.wanted, prepend=False, append=False)).tolist())
        expand_classes = min(row, tiling.select_block // 2)
        sizes = {
            "site_keys": 8 * spec.sites,
            "site_stats": 4 * spec.sites * {"objectness": 2, "product": 2, "softmax": 3}.get(spec.scoring, 1),
            "site_boxes": 16 * spec.sites,
            "live_keys": 8 * spec.sites,
            "pooled_keys": 8 * sum(pooled),
            "slot_keys": 8 * slots,
            "nms_keys": 8 * slots,
            "nms_state": 8 * slots,
            "kept_keys": 8 * buckets * spec.most_kept,
            "kept_counts": 4 * buckets,
        }
        padded = [-(-size // 256) * 256 for size in sizes.values()]
        expect(sum(padded) < 2**31, "nms_top_k", "a value whose GPU workspace is under 2 GiB an image", spec.nms_top_k)
        return Constants(
            classes=spec.classes,
            first_class=spec.first_class,
            score_channels=spec.score_channels,
            box_channels=spec.box_channels,
            coding=spec.coding,
            scoring=spec.scoring,
            frame=spec.frame,
            clip=spec.clip,
            input_height=spec.input_size[0],
            input_width=spec.input_size[1],
            extra=float(spec.inclusive_pixels),
            max_log_size=math.inf if spec.max_log_size is None else _single(spec.max_log_size),
            far=FAR,
            eta=_single(spec.nms_eta),
            cut_index=spec.cut_index,
            class_agnostic=spec.class_agnostic,
            class_ranges=len(edges) // 2 if spec.only_classes else 0,
            class_edges=edges,
            exempt_level=len(levels) - 1 if spec.exempt_last_level else -1,
            exempt_cut=spec.exempt_cut,
            most_kept=spec.most_kept,
            rows=spec.rows,
            half_boxes=self.half_boxes,
            half_scores=self.half_scores,
            levels=len(levels),
            sites=spec.sites,
            widths=tuple(level.width for level in levels),
            cells=tuple(level.cells for level in levels),
            anchors=tuple(level.anchors for level in levels),
            x_strides=tuple(_single(level.strides[0]) for level in levels),
            y_strides=tuple(_single(level.strides[1]) for level in levels),
            scale_xys=tuple(_single(level.scale_xy) for level in levels),
            first_sites=spec.first_sites,
            first_anchors=spec.first_anchors,
            quotas=spec.quotas,
            first_slots=starts(spec.quotas),
            slots=slots,
            first_pooled=starts(pooled),
            first_tiles=starts(tiles),
            tiles=tuple(tiles),
            tile_sites=tile_sites,
            tile_classes=tile_classes,
            select_block=tiling.select_block,
            expand_sites=tiling.select_block // expand_classes,
            expand_classes=expand_classes,
            nms_block=tiling.nms_block,
            merge_block=tiling.merge_block,
            buckets=buckets,
            **dict(zip(sizes, starts(padded), strict=True)),
            workspace=sum(padded),
        )


def kernel_arguments(
    spec: OperatorSpec, inputs: Sequence[int], outputs: Sequence[int], workspace: int
) -> tuple[tuple[int, ...], ...]:
    """Every kernel's arguments, from the addresses of the node's inputs and outputs in the node's order."""
    boxes, scores = spec.split_heads(inputs[:-3])
    if any(address % ALIGNMENT for address in (*inputs[:-3], workspace)):
        expect(False, "heads and workspace", f"addresses that are multiples of {ALIGNMENT}", (*inputs[:-3], workspace))
    return tuple(boxes), tuple(scores), (*inputs[-3:], workspace), tuple(outputs)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _single(value: float) -> float:
    return float(np.float32(value))
