"""YOLO text labels, one file an image, with or without a `data.yaml`."""

import os
from collections import defaultdict
from pathlib import Path

from boxwright.datasets.dataset import Notes, Sample, split_of
from boxwright.datasets.labels import Box, make_sample
from boxwright.datasets.locate import IMAGE_FOLDERS, LABEL_FOLDERS, Listing, Tree, fold, missing_image, stem
from boxwright.datasets.yolo_lists import configured_images, configured_names, listed_image, listed_names, load_yaml
from boxwright.errors import InputError
from boxwright.files import read_lines, read_text

MAX_UNNAMED_CLASSES = 10_000
# Text files that exports put among the labels
NOT_LABELS = ("classes", "labels", "train", "val", "valid", "validation", "test", "license", "notes", "requirements")


def label_files(tree: Tree, top: str | None = None) -> list[tuple[Listing, str]]:
    """The text files below `top` or the root that can only be labels."""
    return [
        (folder, name)
        for folder in tree.walk(top)
        for name in folder.files
        if fold(name).endswith(".txt") and not _is_other_text(tree, folder, stem(name))
        if f"{os.sep}imagesets" not in fold(folder.path)
    ]


def _is_other_text(tree: Tree, folder: Listing, name: str) -> bool:
    """Lists and notes that exports put among the labels, unless an image has that name too."""
    other = fold(name) in NOT_LABELS or fold(name).startswith("readme") or folder.folder(f"obj_{name}_data")
    return bool(other) and not tree.image_with_stem(folder.path, name)


def read_yolo(tree: Tree, config: Path | None, notes: Notes) -> tuple[list[str], dict[str, list[Sample]]]:
    """An image with no label file, or an empty one, has no objects."""
    document = load_yaml(config) if config else {}
    if not isinstance(document, dict):
        raise InputError(f"{config} is not a data.yaml: it needs the keys train and names.")
    classes = configured_names(config, document) or listed_names(tree, notes)
    images = configured_images(tree, config, document, notes) if config else {}
    pairs = _pair_with_labels(tree, images) if images else _pair_with_images(tree)

    read: dict[str, Sample] = {}
    for image, label_file in (pair for split in pairs.values() for pair in split.items()):
        if image not in read:
            boxes = _read_boxes(label_file, len(classes), "kpt_shape" in document) if label_file else []
            read[image] = make_sample(image, label_file, boxes, (1, 1), notes)
            if not label_file:
                notes.append(f"{image}: has no label file, so it counts as having no objects")
    used = {label_file for paired in pairs.values() for label_file in paired.values()}
    for folder, name in label_files(tree) if images else ():
        if (path := f"{folder.path}{os.sep}{name}") not in used and tree.image_with_stem(folder.path, stem(name)):
            notes.append(f"{path}: left out, as its image is in none of the train, val and test of {config}")
    if not classes:
        highest = max((sample.table[:, 4].max(initial=0) for sample in read.values()), default=0)
        classes = [str(label) for label in range(int(highest) + 1)]
    return classes, {split: [read[image] for image in paired] for split, paired in pairs.items()}


def _read_boxes(path: str, class_count: int, keypoints: bool) -> list[Box]:
    boxes: list[Box] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (words := line.split()):
            continue
        try:
            label, *values = map(float, words)
        except ValueError:
            raise InputError(
                f"{path}, line {number}: expected numbers with spaces between, got {line[:60]!r}."
            ) from None
        limit = class_count or MAX_UNNAMED_CLASSES
        if not (0 <= label < limit and label.is_integer()):
            raise InputError(f"{path}, line {number}: expected a class from 0 to {limit - 1}, got {words[0]}.")
        values = values[:4] if keypoints else values
        if len(values) == 4:
            x, y, width, height = values
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = (min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2]))
        else:
            raise InputError(
                f"{path}, line {number}: expected a class, then a box or a polygon, got {len(words)} numbers."
            )
        if max(values) > 2:
            raise InputError(f"{path}, line {number}: expected fractions of the image's size, got {max(values):g}.")
        boxes.append((*corners, int(label), False, f"line {number}"))
    return boxes


def _pair_with_labels(tree: Tree, images: dict[str, list[str]]) -> dict[str, dict[str, str | None]]:
    pairs: dict[str, dict[str, str | None]] = defaultdict(dict)
    holders: dict[str, list[Listing]] = {}
    for split, paths in images.items():
        for image in paths:
            folder, _, name = image.rpartition(os.sep)
            if folder not in holders:
                holders[folder] = [*tree.twins(folder, IMAGE_FOLDERS, LABEL_FOLDERS), tree.listing(folder)]
            pairs[split][image] = next(filter(None, (near.file(f"{stem(name)}.txt") for near in holders[folder])), None)
    for folder, near in holders.items():
        for holder, name in label_files(tree, near[0].path):
            if holder is near[0] and not tree.listing(folder).image_with_stem(stem(name)):
                raise missing_image(Path(holder.path, name), stem(name))
    return pairs


def _pair_with_images(tree: Tree) -> dict[str, dict[str, str | None]]:
    labelled: dict[str, str | None] = {}
    for folder, name in label_files(tree):
        path, image = f"{folder.path}{os.sep}{name}", tree.image_with_stem(folder.path, stem(name))
        if not image:
            raise missing_image(path, stem(name))
        if image in labelled:
            raise InputError(f"{image} is labelled by both {labelled[image]} and {path}: give the folder of one.")
        labelled[image] = path

    listed = {}  # Darknet and CVAT list each split's images in a text file.
    for name in tree.listing(tree.root).files:
        if (
            fold(name) in ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")
            and f"{tree.root}{os.sep}{name}" not in labelled.values()
        ):
            source = f"{tree.root}{os.sep}{name}"
            listed.update({listed_image(tree, source, line): split_of(name) for line in read_lines(source)})
    pairs: dict[str, dict[str, str | None]] = defaultdict(dict)
    for path in sorted({image.rpartition(os.sep)[0] for image in labelled}):
        split = tree.split_at(path)
        for image in (f"{path}{os.sep}{name}" for name in tree.listing(path).images):
            pairs[listed.get(image, split)][image] = labelled.get(image)
    return pairs
