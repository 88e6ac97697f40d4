"""COCO JSON."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxwright.datasets.dataset import Notes, Sample, match_classes
from boxwright.datasets.labels import Box, make_sample, stated_frame
from boxwright.datasets.locate import Tree, fold, missing_image, note_unlabelled, parts_of
from boxwright.errors import InputError
from boxwright.files import read_text

Document = dict[str, Any]


def load_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is cut off or is not JSON ({error}).") from error


def is_coco(document: Any) -> bool:
    keys = ("images", "annotations", "categories")
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in keys)


def find_documents(tree: Tree, notes: Notes) -> dict[Path, Document]:
    """The COCO detection files below the root. Broken JSON is an error only if it looks like one of them."""
    paths = [Path(folder.path, name) for folder, name in tree.files(".json")]
    # COCO's own download has keypoints and captions beside the boxes.
    paths = [
        path for path in paths if not path.name.startswith(("person_keypoints_", "captions_", "stuff_", "panoptic_"))
    ]
    documents = {}
    for path in paths:
        try:
            documents[path] = load_json(path)
        except InputError:
            if re.search(rb'"(images|annotations|categories|licenses)"', path.read_bytes()):
                raise
            notes.append(f"{path}: left out, as it is not JSON")
    return {path: document for path, document in documents.items() if is_coco(document)}


def read_coco(tree: Tree, documents: dict[Path, Document], notes: Notes) -> tuple[list[str], dict[str, list[Sample]]]:
    """Classes are the categories in order of id, joined by name where there are several files."""
    classes: dict[str, int] = {}
    splits: dict[str, list[Sample]] = defaultdict(list)
    first_seen: dict[str, tuple[Path, Sample]] = {}
    for path, document in documents.items():
        try:
            samples = _read_document(tree, path, document, classes, notes)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not valid COCO: {problem}.") from error
        for sample in samples:
            other, twin = first_seen.setdefault(sample.path, (path, sample))
            if twin is not sample and sorted(twin.table.tolist()) != sorted(sample.table.tolist()):
                raise InputError(f"{sample.path} has different boxes in {other} and {path}: give the path of one.")
        splits[tree.split_at(str(path.parent), path.stem)] += samples
    note_unlabelled(tree, {sample.path for samples in splits.values() for sample in samples}, notes)
    return list(classes), splits


def _read_document(tree: Tree, path: Path, document: Document, classes: dict[str, int], notes: Notes) -> list[Sample]:
    labels = {
        _id(category["id"]): classes.setdefault(_name(category), len(classes))
        for category in _real_categories(document)
    }
    images = {_id(image["id"]): image for image in document["images"]}
    if len(images) < len(document["images"]):
        raise InputError(f"{path} gives two images the same id, so their boxes cannot be told apart.")
    boxes: dict[str, list[Box]] = {key: [] for key in images}
    for annotation in document["annotations"]:
        name, image, category = f"annotation {annotation.get('id')}", annotation["image_id"], annotation["category_id"]
        if _id(image) not in images:
            raise InputError(f"{path}, {name}: image {image} is not among the file's images.")
        if _id(category) not in labels:
            raise InputError(f"{path}, {name}: category {category} is not among the file's categories.")
        crowd = annotation.get("iscrowd") not in (None, 0, "0")
        boxes[_id(image)].append((*_corners(annotation), labels[_id(category)], crowd, name))

    samples: dict[str, Sample] = {}
    folder, subset = os.fspath(path.parent), path.stem.removeprefix("instances_")
    for key, image in images.items():
        found = tree.image_named(folder, image["file_name"], subset)
        if not found:
            raise missing_image(path, image["file_name"])
        if found in samples:
            raise InputError(f"{path} lists {found} twice: merge the two entries, or correct their file names.")
        frame = stated_frame(float(image.get("height") or 0), float(image.get("width") or 0))
        samples[found] = make_sample(found, f"{path} ({image['file_name']})", boxes[key], frame, notes)
    return list(samples.values())


def result_ids(path: Path, images: Sequence[Any], model_classes: Sequence[str]) -> tuple[dict[Any, Any], list[Any]]:
    """The id that the COCO file `path` gives each of `images`, and the category id, or None, of each class."""
    document = load_json(path)
    try:
        document = {"annotations": [], **document}  # COCO's own test sets come without.
        named: dict[str, list[Any]] = defaultdict(list)
        for image in document["images"]:
            named[fold(parts_of(image["file_name"])[-1])].append(image["id"])
        categories = _real_categories(document)
        classes = tuple(map(_name, categories))
        labelled = {_id(annotation["category_id"]) for annotation in document["annotations"]}
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is not a COCO file with images and categories.") from error
    ids = {image: named[fold(Path(str(image)).name)] for image in images}
    for image, found in ids.items():
        if len(found) != 1:
            raise InputError(f"{path} lists {len(found)} images with the name of {image}, so its id is not known.")
    used = {
        name
        for name, category in zip(classes, categories, strict=True)
        if not labelled or _id(category["id"]) in labelled
    }
    labels = match_classes(model_classes, classes, used, path)
    return {image: found[0] for image, found in ids.items()}, [categories[n]["id"] if n >= 0 else None for n in labels]


def _id(value: Any) -> str:
    """Ids as numbers and as text are the same id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _name(category: Document) -> str:
    """A category without a name is known by its id."""
    return str("" if category["name"] is None else category["name"]).strip() or _id(category["id"])


def _real_categories(document: Document) -> Sequence[Document]:
    """The categories in order of id, without the empty parent of all the others that Roboflow adds."""
    categories = sorted(document["categories"], key=lambda category: (len(_id(category["id"])), _id(category["id"])))
    if len(categories) > 1 and all(other.get("supercategory") == categories[0]["name"] for other in categories[1:]):
        parent = _id(categories[0]["id"])
        if all(_id(annotation["category_id"]) != parent for annotation in document["annotations"]):
            return categories[1:]
    return categories


def _corners(annotation: Document) -> tuple[float, float, float, float]:
    if not annotation.get("bbox") and isinstance(annotation.get("segmentation"), list) and annotation["segmentation"]:
        points = [float(value) for polygon in annotation["segmentation"] for value in polygon]
        return min(points[0::2]), min(points[1::2]), max(points[0::2]), max(points[1::2])
    if len(annotation["bbox"]) != 4:
        raise ValueError(f"the bbox of annotation {annotation.get('id')} does not have 4 numbers")
    x, y, width, height = map(float, annotation["bbox"])
    return x, y, x + width, y + height
