import numpy as np
import pytest

from boxwright.runtime import Detections
from boxwright.runtime.draw import _font_for, draw

FOUND = Detections(np.array([[20, 30, 90, 70]], np.float32), np.array([0.5], np.float32), np.array([0]))


def picture(name):
    return draw(np.zeros((100, 120, 3), np.uint8), FOUND, [name])


def test_a_box_is_outlined():
    drawn = picture("cat").any(2)
    assert drawn[70, 20:91].all() and drawn[30:71, 90].all() and not drawn[35:68, 23:88].any()


@pytest.mark.parametrize("names", [("кот", "пёс"), ("猫", "犬")])
def test_names_in_other_scripts_are_drawn_or_numbered(names):
    """Never as the empty boxes of a font that lacks them, which would be the same for both names."""
    first, second = map(picture, names)
    if _font_for("".join(names), 11):
        assert not np.array_equal(first, second)
    else:
        assert np.array_equal(first, picture("0"))
