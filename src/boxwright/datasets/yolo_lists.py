"""What describes a YOLO data set: its `data.yaml`, and its lists of class names and of images."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from boxwright.datasets.dataset import Notes, split_of
from boxwright.datasets.locate import Tree, fold, missing_image, parts_of
from boxwright.errors import InputError
from boxwright.files import read_lines, read_text

NAME_LISTS = ("classes.txt", "labels.txt", "_darknet.labels")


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


def configured_names(config: Path | None, document: dict[str, Any]) -> list[str]:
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


def listed_names(tree: Tree, notes: Notes) -> list[str]:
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


def configured_images(tree: Tree, config: Path, document: dict[str, Any], notes: Notes) -> dict[str, list[str]]:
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
                images[split_of(key)] += [listed_image(tree, found, line) for line in read_lines(found)]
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


def listed_image(tree: Tree, source: str, line: str) -> str:
    if image := _resolve(tree, line) or tree.image_named(str(Path(source).parent), line):
        return image
    raise missing_image(source, line)
