"""`boxwright detect`."""

import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from boxwright.cli import FAILED
from boxwright.cli.arguments import DETECTOR_OPTIONS, given
from boxwright.errors import InputError
from boxwright.runtime import Detector
from boxwright.runtime.draw import draw, save_picture
from boxwright.runtime.images import find_images, is_image_name, to_pixels


def run(arguments: Namespace) -> int:
    paths = list(dict.fromkeys(path for source in arguments.sources for path in find_images(source)))
    pictures = picture_paths(paths, Path(arguments.output)) if arguments.output else {}
    detector = Detector(arguments.model, **given(arguments, *DETECTOR_OPTIONS))
    results, errors = [], []
    for path in tqdm(paths, unit=" images", leave=False, delay=1, disable=None):
        try:
            image = to_pixels(path)
        except InputError as error:
            errors.append({"image": str(path), "error": str(error)})
            tqdm.write(f"boxwright: {error}", sys.stderr)
            continue
        found = detector(image)
        if pictures:
            save_picture(pictures[path], draw(image, found, detector.classes))
        records = found.to_records(detector.classes)
        if arguments.json:
            results.append({"image": str(path), "height": len(image), "width": image.shape[1], "detections": records})
        else:
            counts = Counter(record["name"] for record in records)
            tqdm.write(f"{path}: {', '.join(f'{count} {name}' for name, count in counts.items()) or 'nothing'}")
    if arguments.json:
        print(json.dumps({"backend": detector.backend, "images": results, "errors": errors}))
    return FAILED if errors else 0


def picture_paths(paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each image's picture goes: its path below the images' common folder, so that no two collide."""
    full = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (a link keeps its own name)
    common = os.path.commonpath([path.parent for path in full])
    targets = [folder / path.relative_to(common) for path in full]
    targets = [target if is_image_name(target.name) else target.with_name(f"{target.name}.jpg") for target in targets]
    if not {path.resolve() for path in paths}.isdisjoint(target.resolve() for target in targets):
        raise InputError(f"Pictures written to {folder} would replace the images themselves: choose another folder.")
    return dict(zip(paths, targets, strict=True))
