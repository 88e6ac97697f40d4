"""The six arcs of the YOLOv3 loss: how each scores a box, and where its biases start."""

from typing import NamedTuple

from boxwright.plugins.spec import Scoring


class Arc(NamedTuple):
    scoring: Scoring
    focal: bool
    objectness_bias: float
    class_bias: float

    @property
    def spare_channels(self) -> int:
        """Sigmoid scoring leaves a YOLO head's objectness channel unread."""
        return int(self.scoring == "sigmoid")


ARCS = {
    "default": Arc("objectness", False, -5.0, -5.0),
    "Fdefault": Arc("objectness", True, -5.0, -5.0),
    "uBCE": Arc("sigmoid", False, 0.0, -9.0),
    "uFBCE": Arc("sigmoid", True, 0.0, -6.5),
    "uCE": Arc("softmax", False, 10.0, -0.1),
    "uFCE": Arc("softmax", True, 7.7, -1.1),
}
