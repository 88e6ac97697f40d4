"""Every CPU gives the network the same bytes."""

import hashlib
import platform

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from boxwright.runtime import preprocess

SIZES = st.tuples(*[st.integers(1, 400)] * 2)


def resized(image, size, use_opencv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preprocess, "OPENCV_ROUNDS_AS_SPECIFIED", use_opencv)
        return preprocess.resize(image, preprocess.Placement(0, 0, *size))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV on x86-64 is the definition")
@given(SIZES, SIZES, st.sampled_from([1, -1]))
@example((640, 640), (320, 320), 1)  # OpenCV has a path of its own for halving.
@example((1080, 1920), (234, 416), -1)
@example((64, 48), (64, 48), 1)
def test_it_gives_opencvs_bytes(source, size, channel_step):
    image = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)[..., ::channel_step]
    assert np.array_equal(resized(image, size, False), cv2.resize(image, size[::-1])) and image.flags.writeable


def test_this_machine_gives_the_bytes_of_opencv_on_x86():
    image = (np.arange(480 * 640 * 3) ** 2 % 251).astype(np.uint8).reshape(480, 640, 3)
    content = preprocess.resize(image, preprocess.Placement(0, 0, 320, 320)).tobytes()
    assert hashlib.sha256(content).hexdigest()[:16] == "46bb75b3f6ef9aeb"
