"""YOLO text labels, one file an image, with or without a `data.yaml`."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from boxwright.datasets.dataset import Notes, Sample, split_of
from boxwright.datasets.labels import Box, make_sample
from boxwright.datasets.locate import IMAGE_FOLDERS, LABEL_FOLDERS, Listing, Tree, fold, missing_image, parts_of, stem
from boxwright.errors import InputError
from boxwright.files import read_lines, read_text

NAME_LISTS = ("classes.txt", "labels.txt", "_darknet.labels")
MAX_UNNAMED_CLASSES = 10_000
# Text files that exports put among the labels
NOT_LABELS = ("classes", "labels", "train", "val", "valid", "validation", "test", "license", "notes", "requirements")


def load_yaml(path: Path) -> Any:
    try:
        # Every value as text: a class named `no` or `010` keeps its name.
        return yaml.load(read_text(path).expandtabs(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML ({' '.join(str(error).split())}).") from error


def find_config(tree: Tree) -> Path | None:
    """The `data.yaml` in the root, or else its one YAML file that names classes, or else a `data.yaml` further down."""
    found = [(folder, Path(folder.path, name)) for suffix in (".yaml", ".yml") for folder, name in tree.files(suffix)]
    beside = [path for folder, path in found if folder.path == tree.root]
    paths = (
        [path for path in beside if fold(path.stem) == "data"]
        or [path for path in beside if isinstance(document := load_yaml(path), dict) and "names" in document]
        or [path for _, path in found if fold(path.stem) == "data"]
    )
    if len(paths) > 1:
        raise InputError(f"{tree.root} holds both {paths[0]} and {paths[1]}: give the path of one.")
    return paths[0] if paths else None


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
    classes = _configured_names(config, document) or _listed_names(tree, notes)
    images = _configured_images(tree, config, document, notes) if config else {}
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


def _configured_names(config: Path | None, document: dict[str, Any]) -> list[str]:
    names = document.get("names") or []
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise InputError(f"{config}: the keys of names must run from 0 to {len(names) - 1}.")
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{config}: names must be a list of class names.")
    if names and document.get("nc", str(len(names))) != str(len(names)):
        raise InputError(f"{config} has nc: {document['nc']}, but {len(names)} names.")
    return names


def _listed_names(tree: Tree, notes: Notes) -> list[str]:
    """From the lists of names in the data set, which must agree, or else from those in the folder above it."""
    for folders in (list(tree.walk()), [tree.listing(str(Path(tree.root).parent))]):
        paths = [
            Path(at.path, name)
            for at in folders
            for name in at.files
            if fold(name) in NAME_LISTS or fold(name).endswith(".names")
        ]
        # LabelImg's list grows as classes are met, so one folder's may be the start of another's.
        lists = sorted(((read_lines(path), path) for path in paths), key=lambda pair: -len(pair[0]))
        for names, path in lists[1:]:
            if names != lists[0][0][: len(names)]:
                raise InputError(
                    f"{lists[0][1]} and {path} list different classes: keep one, or add a data.yaml with names."
                )
        if lists:
            if folders[0].path != tree.root:
                notes.append(f"{lists[0][1]}: gives the class names, although it is outside the data set's folder")
            return lists[0][0]
    return []


def _configured_images(tree: Tree, config: Path, document: dict[str, Any], notes: Notes) -> dict[str, list[str]]:
    """The images of each split that a `data.yaml` names."""
    images: dict[str, list[str]] = defaultdict(list)
    # Roboflow writes ../train for a folder beside the file, and then ../valid is not some other export's.
    train = str(document.get("train", ""))
    confined = train.startswith("..") and (_resolve(tree, train) or "").startswith(tree.root + os.sep)
    for key, entries in document.items():
        if fold(key) not in ("train", "val", "valid", "validation", "test") or entries in ("", "null", "~"):
            continue
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            found = _resolve(tree, entry, str(document.get("path", "")))
            if found and confined and entry.startswith("..") and not found.startswith(tree.root + os.sep):
                found = None
            if found is None and split_of(key) == "train":
                raise InputError(f"{config}: the {key} path {entry} is not beside it: correct the path.")
            if found is None:
                notes.append(f"{config}: left out the {key} split, as {entry} does not exist")
            elif Path(found).is_dir():
                images[split_of(key)] += [f"{at.path}{os.sep}{name}" for at in tree.walk(found) for name in at.images]
            else:
                images[split_of(key)] += [_listed_image(tree, found, line) for line in read_lines(found)]
    return images


def _resolve(tree: Tree, written: str, base: str = "") -> str | None:
    """A file or folder that was called `written`: below the root, or else exactly where that says."""
    parts = parts_of(written)

    def below_root(steps: list[str]) -> str | None:
        holder = tree.descend(tree.root, steps[:-1])
        return holder and (tree.listing(holder).folder(steps[-1]) or tree.listing(holder).file(steps[-1]))

    if parts and (found := below_root(parts_of(base) + parts) or below_root(parts)):
        return found
    exact = os.path.normpath(Path(tree.root, base.replace("\\", "/"), written.replace("\\", "/")))
    if Path(exact).exists():
        return exact
    # A stale prefix is dropped, but never the step that tells the splits apart.
    tails = [parts[skipped:] for skipped in range(1, len(parts))]
    return next(
        filter(None, (below_root(tail) for tail in tails if split_of(*tail[::-1]) == split_of(*parts[::-1][:2]))), None
    )


def _listed_image(tree: Tree, source: str, line: str) -> str:
    if image := _resolve(tree, line) or tree.image_named(str(Path(source).parent), line):
        return image
    raise missing_image(source, line)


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
            listed.update({_listed_image(tree, source, line): split_of(name) for line in read_lines(source)})
    pairs: dict[str, dict[str, str | None]] = defaultdict(dict)
    for path in sorted({image.rpartition(os.sep)[0] for image in labelled}):
        split = tree.split_at(path)
        for image in (f"{path}{os.sep}{name}" for name in tree.listing(path).images):
            pairs[listed.get(image, split)][image] = labelled.get(image)
    return pairs
