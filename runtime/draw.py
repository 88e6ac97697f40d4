"""Pictures with boxes drawn on them."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from boxwright.files import write_atomically
from boxwright.runtime.detections import Detections
from boxwright.runtime.images import Pixels


def draw(image: Pixels, found: Detections, classes: Sequence[str], scores: bool = True) -> Pixels:
    """A copy of `image` with each box outlined and named, the best on top."""
    picture = Image.fromarray(image)
    pen, unit = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 1)
    font = ImageFont.load_default(7 + 4 * unit)
    for record in reversed(found.to_records(classes)):
        x1, y1, x2, y2 = record["box"]
        # Steps of the golden ratio keep neighbouring labels' hues apart.
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(record["label"] * 0.618 % 1, 0.65, 1))
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=unit)
        text = f"{record['name']} {record['score']:.2f}" if scores else record["name"]
        _, _, width, height = pen.textbbox((unit, unit), text, font)
        left, top = max(min(x1, picture.width - width), 0), max(y1 - height, 0)
        pen.rectangle((left, top, left + width + unit, top + height), fill=colour)
        pen.text((left + unit, top), text, "black", font)
    return np.asarray(picture)


def save_picture(path: Path, image: Pixels) -> None:
    """Write `image` in the format that the suffix of `path` names."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, Image.registered_extensions()[path.suffix.lower()], quality=92)
    write_atomically({path: encoded.getvalue()})
