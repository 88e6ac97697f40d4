"""Telling a data set's format from its path alone."""

from pathlib import Path

from boxwright.datasets import coco, voc, yolo, yolo_lists
from boxwright.datasets.dataset import UNSPLIT, Dataset, Notes, Sample, tidy_splits
from boxwright.datasets.locate import Tree
from boxwright.errors import InputError, OnError, skipping
from boxwright.files import StrPath, as_path, existing_file


class NoLabelsError(InputError):
    """A folder holds no label files of any known format."""


def read_dataset(path: StrPath, on_error: OnError | None = None) -> Dataset:
    """Read a folder, a COCO JSON or a `data.yaml`.

    A folder that holds several formats is read as the first of: `data.yaml`, COCO, VOC, plain YOLO.
    `on_error` gets the error of an image that cannot be opened, which is then left out. By default it is raised.
    """
    source = as_path(path)
    notes = Notes()
    name, (classes, splits) = _read_folder(source, notes) if source.is_dir() else _read_file(source, notes)
    for message in notes.unreadable.values():
        with skipping(on_error):
            raise InputError(message)
    if not any(sample.height for samples in splits.values() for sample in samples):
        raise InputError(f"{source} has no labelled images.")
    splits = tidy_splits(splits)
    if "train" in splits and UNSPLIT in splits:
        assigned = {sample.path for split, samples in splits.items() if split != UNSPLIT for sample in samples}
        spare = (sample.path for sample in splits[UNSPLIT] if sample.path not in assigned)
        notes += [f"{image}: in none of train, val and test, so it is not trained on" for image in spare]
    return Dataset(source, name, tuple(classes), splits, tuple(notes))


def _read_file(path: Path, notes: Notes) -> tuple[str, tuple[list[str], dict[str, list[Sample]]]]:
    tree, suffix = Tree(existing_file(path).parent), path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return "YOLO", yolo.read_yolo(tree, path, notes)
    if suffix == ".json" and coco.is_coco(document := coco.load_json(path)):
        return "COCO", coco.read_coco(tree, {Path(tree.root, path.name): document}, notes)
    raise InputError(
        f"{path} is not a data set: give a folder, a data.yaml, or a COCO JSON with images and annotations."
    )


def _read_folder(path: Path, notes: Notes) -> tuple[str, tuple[list[str], dict[str, list[Sample]]]]:
    tree = Tree(path)
    if config := yolo_lists.find_config(tree):
        return "YOLO", yolo.read_yolo(tree if str(config.parent) == tree.root else Tree(config.parent), config, notes)
    if documents := coco.find_documents(tree, notes):
        return "COCO", coco.read_coco(tree, documents, notes)
    if (labelled := voc.read_voc(tree, notes))[1]:
        return "VOC", labelled
    if yolo.label_files(tree):
        return "YOLO", yolo.read_yolo(tree, None, notes)
    raise NoLabelsError(f"{path} holds no COCO, VOC or YOLO labels.")
