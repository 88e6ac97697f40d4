"""`Detector`: images in, boxes out, over any kind of model file."""

from collections.abc import Sequence
from typing import Any, overload

from boxwright.files import StrPath
from boxwright.plugins.spec import check_threshold
from boxwright.runtime.backends import Backend, Device, LoadOptions, open_backend
from boxwright.runtime.detections import Detections, unpad
from boxwright.runtime.images import ImageSource, to_pixels
from boxwright.runtime.preprocess import preprocess


class Detector:
    """Finds objects with an engine, an ONNX file, a checkpoint or a Darknet cfg.

    Args:
        model: the file. Its suffix says which kind it is.
        score_threshold: a box must score strictly above it.
        iou_threshold: a box is dropped if it overlaps a better one of its class by more than this.
        threads: CPU threads. By default, one a core.
        device: `cpu`, `cuda`, or `auto` for a GPU where one can be used.
        weights: a Darknet cfg's weights, if they are not beside it.
        names: a file of class names, one a line, in place of the model's own.

    Attributes:
        backend: what runs the network and the operator, in words.
        classes: the name of each label.
        card: the model card.
    """

    def __init__(
        self,
        model: StrPath | Backend,
        score_threshold: float = 0.25,
        iou_threshold: float = 0.45,
        threads: int | None = None,
        *,
        device: Device = "auto",
        weights: StrPath | None = None,
        names: StrPath | None = None,
    ) -> None:
        check_threshold("score_threshold", score_threshold)
        check_threshold("iou_threshold", iou_threshold)
        if isinstance(model, Backend):
            self._runner = model
        else:
            self._runner = open_backend(model, LoadOptions(device, threads, weights, names))
        self.card = self._runner.card
        self.classes = self.card.classes
        self.backend = self._runner.description
        self.score_threshold, self.iou_threshold = score_threshold, iou_threshold

    @overload
    def __call__(self, images: ImageSource) -> Detections: ...

    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...

    def __call__(self, images: ImageSource | Sequence[ImageSource]) -> Detections | list[Detections]:
        """Detect in a path, PIL image or RGB uint8 array. A list of them, of any length and sizes, gives a list."""
        if not isinstance(images, list | tuple):
            return self([images])[0]
        thresholds = self.card.operator.thresholds(self.score_threshold, self.iou_threshold)
        found: list[Detections] = []
        for start in range(0, len(images), self._runner.max_batch):
            pixels = [to_pixels(image) for image in images[start : start + self._runner.max_batch]]
            found += unpad(self._runner.run(*preprocess(self.card, pixels), thresholds))
        return found

    def __repr__(self) -> str:
        return f"<Detector of {len(self.classes)} classes on {self.backend}>"
