import cv2
import numpy as np
import pytest
from PIL import Image

from boxwright.errors import InputError
from boxwright.runtime.images import to_pixels
from tests.support import shared

ORANGE = Image.new("RGB", (6, 4), (255, 102, 0))


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (6, 4), 77), (77, 77, 77)),
        ("grey16.png", Image.fromarray(np.full((4, 6), 77 * 257, np.uint16)), (77, 77, 77)),
        ("palette.png", ORANGE.convert("P"), (255, 102, 0)),
        ("clear.png", Image.new("RGBA", (6, 4), (9, 9, 9, 0)), (255, 255, 255)),
        ("cmyk.tif", ORANGE.convert("CMYK"), (255, 102, 0)),
    ],
)
def test_modes_look_as_in_a_viewer(name, image, colour, tmp_path):
    image.save(tmp_path / name)
    assert to_pixels(tmp_path / name).tolist() == [[list(colour)] * 6] * 4


def test_real_files():
    folder = shared("data/images")
    for path in folder.glob("*.jpg"):  # OpenCV also obeys EXIF.
        np.testing.assert_allclose(to_pixels(path), cv2.imread(str(path))[..., ::-1], atol=1)
    assert all(to_pixels(path).std() > 20 for path in folder.iterdir())


@pytest.mark.parametrize("keep", [0, 10, 2000])
def test_a_cut_off_image_is_refused(keep, pictures, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(pictures[0].read_bytes()[:keep])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        to_pixels(tmp_path / "cut.jpg")
