"""Pictures with boxes drawn on them."""

import colorsys
import io
import shutil
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from boxwright.files import write_atomically
from boxwright.runtime.detections import Detections
from boxwright.runtime.images import Pixels


def draw(image: Pixels, found: Detections, classes: Sequence[str], scores: bool = True) -> Pixels:
    """A copy of `image` with each box outlined and named, the best on top."""
    # OpenCV undoes a reversed view of BGR several times faster than Pillow would.
    picture = Image.fromarray(cv2.cvtColor(image[..., ::-1], cv2.COLOR_BGR2RGB) if image.strides[2] < 0 else image)
    pen, unit = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 1)
    for record in reversed(found.to_records(classes)):
        x1, y1, x2, y2 = record["box"]
        # Steps of the golden ratio keep neighbouring labels' hues apart.
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(record["label"] * 0.618 % 1, 0.65, 1))
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=unit)
        font, name = _font_for(record["name"], 7 + 4 * unit), record["name"]
        if font is None:
            font, name = _font_for("", 7 + 4 * unit), str(record["label"])
        text = f"{name} {record['score']:.2f}" if scores else name
        _, _, width, height = pen.textbbox((unit, unit), text, font)
        left, top = max(min(x1, picture.width - width), 0), max(y1 - height, 0)
        pen.rectangle((left, top, left + width + unit, top + height), fill=colour)
        pen.text((left + unit, top), text, "black", font)
    return np.asarray(picture)


@lru_cache(maxsize=4096)
def _font_for(text: str, size: int) -> Any:
    """A font that has every letter of `text`, or None. Pillow's own has little beyond ASCII."""
    if text.isascii():
        return ImageFont.load_default(size)
    found = _system_font(
        " ".join(f"{ord(letter):x}" for letter in sorted(set(text) | set("0123456789.")) if letter.isprintable())
    )
    return found and ImageFont.truetype(found[0], size, found[1])


@lru_cache(maxsize=4096)
def _system_font(code_points: str) -> tuple[str, int] | None:
    if not shutil.which("fc-list"):
        return None
    command = [
        "fc-list",
        "--format",
        "%{weight}\t%{slant}\t%{index}\t%{file}\n",
        f":outline=true:charset={code_points}",
    ]
    fonts = [line.split("\t") for line in subprocess.run(command, capture_output=True, text=True).stdout.splitlines()]
    # Upright and regular first, which fontconfig numbers 0 and 80.
    best = min(fonts, key=lambda font: (font[1] != "0", font[0] != "80", "Sans" not in font[3], font[3]), default=None)
    return (best[3], int(best[2])) if best else None


def save_picture(path: Path, image: Pixels) -> None:
    """Write `image` in the format that the suffix of `path` names."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, Image.registered_extensions()[path.suffix.lower()], quality=92)
    write_atomically({path: encoded.getvalue()})
