"""A data set in memory, whatever format it came in."""

import logging
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from boxwright.errors import InputError

logger = logging.getLogger("boxwright")

UNSPLIT = "all"
VALIDATION_SHARE, MOST_HELD_OUT = 0.2, 5000
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:val|ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?![a-z])")


def split_of(*names: str) -> str:
    """`train`, `val` or `test`, from the first of these file or folder names that says which."""
    for name in names:
        if match := _SPLIT.search(name.lower()):
            return match[1] or match[2] or match[3]
    return UNSPLIT


def is_split_name(name: str) -> bool:
    """Whether `name` is a split's and no more, as `valid` and `train2017` are and `test_tube` is not."""
    return bool(_SPLIT.fullmatch(name.lower().rstrip("0123456789")))


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One image's labels, in the pixels of the upright image."""

    path: str
    height: int
    width: int
    table: NDArray[np.float32]  # [n, 6]: x1, y1, x2, y2, label, ignored

    @property
    def boxes(self) -> NDArray[np.float32]:
        return self.table[:, :4]

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.table[:, 4].astype(np.int64)

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """COCO's crowds and VOC's difficult objects: neither targets in training, nor hits or misses in scoring."""
        return self.table[:, 5] > 0


class Notes(list[str]):
    """What a reader has to tell: a line for each change, and the message for each image that cannot be opened."""

    def __init__(self) -> None:
        self.unreadable: dict[str, str] = {}


@dataclass(frozen=True)
class Dataset:
    source: Path
    format: str
    classes: tuple[str, ...]
    listed: dict[str, list[Sample]]  # the splits, with a sample of no size for each image that cannot be opened
    notes: tuple[str, ...]  # each box that was dropped or clipped, and each image left out, by file

    @cached_property
    def splits(self) -> dict[str, list[Sample]]:
        return {name: kept for name, samples in self.listed.items() if (kept := _readable(samples))}

    @property
    def samples(self) -> list[Sample]:
        """Every image, once."""
        return _distinct(sample for split in self.splits.values() for sample in split)

    def split(self, name: str | None = None) -> tuple[str, list[Sample]]:
        """A split's name and images. By default the first that there is of `val`, `test` and all images."""
        if name is None:
            name = next((name for name in ("val", "test") if name in self.listed), UNSPLIT)
        if name == UNSPLIT:
            return name, self.samples
        known = name if name in self.listed else split_of(name)
        if known == "val" and known not in self.listed:
            return known, self.for_training()[1]
        if known == UNSPLIT or known not in self.listed:
            raise InputError(f"{self.source} has no split named {name}: choose from {', '.join(self.listed)}.")
        return known, _readable(self.listed[known])

    def for_training(self) -> tuple[list[Sample], list[Sample]]:
        """Training and validation images, with none in both. The test split is used only if it is all there is."""
        training, validation = self._divide()  # With the unreadable images, so that losing one moves no other.
        return _readable(training), _readable(validation)

    def _divide(self) -> tuple[list[Sample], list[Sample]]:
        train = self.listed.get("train") or self.listed.get(UNSPLIT)
        if train and "val" in self.listed:
            held_out = {sample.path for sample in self.listed["val"]}
            rest = [sample for sample in train if sample.path not in held_out]
            if len(rest) < len(train):
                logger.info(
                    "%d validation images are also listed for training, and are left out of it.", len(train) - len(rest)
                )
            return rest, self.listed["val"]
        pool = sorted(train or self.listed.get("val") or self.listed["test"], key=lambda sample: sample.path)
        if len(pool) < 2:
            raise InputError(f"{self.source} has one image to train on, and at least two are needed.")
        random.Random(0).shuffle(pool)  # Always this seed, so that `eval --split val` finds the same images.
        count = min(max(round(len(pool) * VALIDATION_SHARE), 1), MOST_HELD_OUT)
        logger.info("%s has no separate validation split: holding out %d of %d images.", self.source, count, len(pool))
        return pool[count:], pool[:count]

    def label_map(self, model_classes: Sequence[str]) -> NDArray[np.int64]:
        """For each of a model's labels, this data set's label, or -1."""
        labels = np.unique(np.concatenate([sample.labels for sample in self.samples]))
        return match_classes(model_classes, self.classes, {self.classes[label] for label in labels}, self.source)


def match_classes(
    model_classes: Sequence[str], classes: tuple[str, ...], used: set[str], source: object
) -> NDArray[np.int64]:
    """For each of a model's labels, the label among `classes`, of which those in `used` have boxes, or -1.

    By name where the model knows every class that has boxes. Otherwise by position, if the counts agree and
    no shared name says that the order differs.
    """
    own = {name: label for label, name in enumerate(classes)}
    unknown = sorted(used - set(model_classes))
    if tuple(model_classes) != classes and not unknown:
        return np.array([own.get(name, -1) for name in model_classes])
    in_order = all(own.get(name, label) == label for label, name in enumerate(model_classes))
    numbered = classes == tuple(map(str, range(len(classes)))) and len(own) <= len(model_classes)
    if not in_order or not (numbered or len(model_classes) == len(classes)):
        raise InputError(
            f"{source} has classes that the model does not ({', '.join(unknown[:5])}), and the two lists "
            "do not match by position: give the model matching names with --names."
        )
    if unknown:
        logger.info("Classes are matched by position, as %d names differ (such as %s).", len(unknown), unknown[0])
    labels = np.arange(len(model_classes))
    return np.where(labels < len(classes), labels, -1)


def tidy_splits(splits: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Each image once a split. A split that holds the whole training split keeps only its other images, if any."""
    splits, train = dict(splits), {sample.path for sample in splits.get("train", ())}
    for name, samples in splits.items():
        if name != "train" and train <= {sample.path for sample in samples}:
            splits[name] = [sample for sample in samples if sample.path not in train]
    return {name: _distinct(samples) for name, samples in splits.items() if samples}


def _readable(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.height]


def _distinct(samples: Iterable[Sample]) -> list[Sample]:
    return list({sample.path: sample for sample in samples}.values())
