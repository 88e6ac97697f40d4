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
from boxwright.plugins.spec import FAR, Level, OperatorSpec, starts

WARP = 32  # threads
SECTOR = 32  # Bytes. Atomic additions to one sector of memory wait for each other.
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
    # How the work is cut up
    group_classes: tuple[int, ...]
    first_groups: tuple[int, ...]
    first_pooled: tuple[int, ...]
    first_tiles: tuple[int, ...]
    tiles: tuple[int, ...]
    tile_sites: tuple[int, ...]
    thread_sites: tuple[int, ...]
    depth: int
    select_threads: int
    select_rows: int
    expand_rows: int
    few_candidates: int
    bins: int
    buckets: int
    bucket_room: int
    kept_room: int
    nms_threads: int
    nms_rows: int
    nms_list_rows: int
    merge_buckets: int
    merge_block: int
    # Byte offsets into one image's workspace, and its size
    level_lengths: int
    bucket_lengths: int
    site_stats: int
    site_boxes: int
    pooled_keys: int
    crowded_keys: int
    bucket_keys: int
    chunk_keys: int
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

    depth: int = 16  # classes that a thread of the scan loads at once
    thread_sites: int = 2  # sites that it loads them for
    level_groups: int = 65536  # A level's groups take more classes each until there are about this few of them.
    select_threads: int = 512
    select_rows: int = 4  # keys that each of them holds at once
    expand_rows: int = 2  # classes of a crowded group that each of them reads at once
    few_candidates: int = 8192  # Crowded groups with no more in all are read again without finding a floor first.
    bins: int = 256  # of the histograms that find a k-th best key
    buckets: int = 128  # NMS programs an image, each with its share of the classes
    nms_threads: int = 128
    nms_rows: int = 2  # candidates that each of them holds at once
    nms_list_rows: int = 8  # keys that each of them holds while a chunk is chosen
    merge_tile: int = 1024  # pairs of a kept box and a bucket that a program of the merge searches at once
    merge_warps: int = 4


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
        merge = Launch("merge_buckets", c.buckets, self.tiling.merge_warps)
        if not c.most_kept:
            return (merge,)
        return (
            Launch("clear_lists", 1, 1),
            Launch("scan_groups", sum(c.tiles), 1),
            Launch("select_candidates", c.levels, c.select_threads // WARP),
            Launch("suppress_bucket", c.buckets, c.nms_threads // WARP),
            merge,
        )

    @cached_property
    def _depth(self) -> int:
        return min(self.tiling.depth, _power_of_two(self.spec.classes))

    def _group_classes(self, level: Level) -> int:
        """Classes in a group, a multiple of the depth. Small groups give a tight floor, and large ones short lists."""
        steps = math.ceil(self.spec.classes / self._depth)
        if self.spec.scoring == "softmax":  # Its sum needs all of a site's classes.
            return steps * self._depth
        groups_a_site = max(self.tiling.level_groups // level.sites, 1)
        return math.ceil(steps / groups_a_site) * self._depth

    def _thread_sites(self, level: Level) -> int:
        """Neighbouring sites that a thread loads as one word, where the planes' alignment allows."""
        if self.spec.scoring in ("objectness", "product"):  # Objectness masks each site by itself.
            return 1
        return math.gcd(level.cells, self.tiling.thread_sites)

    @cached_property
    def constants(self) -> Constants:
        spec, tiling, levels = self.spec, self.tiling, self.spec.levels
        group_classes, thread_sites = tuple(map(self._group_classes, levels)), tuple(map(self._thread_sites, levels))
        groups, tiles, pooled = [], [], []
        for level, quota, group, sites in zip(levels, spec.quotas, group_classes, thread_sites, strict=True):
            groups_a_site = math.ceil(spec.classes / group)
            groups.append(level.sites * groups_a_site)
            tiles.append(math.ceil(level.sites / (WARP * sites)) * groups_a_site)
            most_pooled = max(groups[-1] + tiling.few_candidates, quota + (quota + 1) * group)
            pooled.append(min(most_pooled, level.sites * spec.classes))
        buckets = 1 if spec.class_agnostic else min(tiling.buckets, spec.classes)
        bucket_room = min(sum(spec.quotas), spec.sites * math.ceil(spec.classes / buckets))
        kept_room = min(spec.most_kept, bucket_room)
        edges = tuple(np.flatnonzero(np.diff(spec.wanted, prepend=False, append=False)).tolist())
        sizes = {
            "level_lengths": 8 * len(levels),
            "bucket_lengths": SECTOR * buckets,
            "site_stats": 4 * spec.sites * {"objectness": 1, "product": 1, "softmax": 2}.get(spec.scoring, 0),
            "site_boxes": 16 * spec.sites,
            "pooled_keys": 8 * sum(pooled),
            "crowded_keys": 8 * sum(groups),
            "bucket_keys": 8 * buckets * bucket_room,
            "chunk_keys": 8 * buckets * tiling.nms_rows * tiling.nms_threads,
            "kept_keys": 8 * buckets * kept_room,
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
            group_classes=group_classes,
            first_groups=starts(groups),
            first_pooled=starts(pooled),
            first_tiles=starts(tiles),
            tiles=tuple(tiles),
            tile_sites=tuple(WARP * sites for sites in thread_sites),
            thread_sites=thread_sites,
            depth=self._depth,
            select_threads=tiling.select_threads,
            select_rows=tiling.select_rows,
            expand_rows=min(tiling.expand_rows, self._depth),
            few_candidates=tiling.few_candidates,
            bins=tiling.bins,
            buckets=buckets,
            bucket_room=bucket_room,
            kept_room=kept_room,
            nms_threads=tiling.nms_threads,
            nms_rows=tiling.nms_rows,
            nms_list_rows=tiling.nms_list_rows,
            merge_buckets=_power_of_two(buckets),
            merge_block=min(tiling.merge_tile // _power_of_two(buckets), WARP * tiling.merge_warps),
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
