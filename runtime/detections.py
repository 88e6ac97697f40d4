"""What a detector finds in one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.plugins.spec import Outputs


@dataclass(frozen=True, eq=False)
class Detections:
    """Boxes, best first."""

    boxes: NDArray[np.float32]  # [n, 4] xyxy, in the pixels of the image as it was given
    scores: NDArray[np.float32]  # [n]
    labels: NDArray[np.int32]  # [n], indices into the detector's classes

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Detections":
        """Some of the boxes, as in `found[found.scores > 0.5]`."""
        rows = np.atleast_1d(np.arange(len(self))[rows])
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows])

    def to_records(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        """One dictionary a box, ready for JSON."""
        rows = zip(self.boxes.tolist(), self.scores.tolist(), self.labels.tolist(), strict=True)
        return [{"box": box, "score": score, "label": label, "name": classes[label]} for box, score, label in rows]


def unpad(outputs: Outputs) -> list[Detections]:
    """The operator's fixed-shape arrays as one result an image."""
    return [
        Detections(outputs.boxes[image, :count], outputs.scores[image, :count], outputs.labels[image, :count])
        for image, count in enumerate(outputs.counts.tolist())
    ]
