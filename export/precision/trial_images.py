"""The images that a lower precision is calibrated and measured on."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from boxwright import metrics
from boxwright.errors import InputError, OnError, expect
from boxwright.export.images import Data, images_of
from boxwright.runtime import Detections, ModelCard
from boxwright.runtime.images import decode_each
from boxwright.runtime.preprocess import preprocess

logger = logging.getLogger("boxwright")

MOST_IMAGES = 256


class TrialImages(NamedTuple):
    feeds: list[tuple[Any, Any]]  # each image, preprocessed
    score: Callable[[Sequence[Detections]], metrics.Scores] | None  # of one result for each, where they have labels


def read_trial_images(data: Data | None, card: ModelCard, on_error: OnError | None) -> TrialImages:
    """Images spread over all of `data`. A data set gives its training split, so the others stay fit for scoring."""
    if data is None:
        logger.info("Measuring FP16 on generated images: give --calibration to measure it on your own.")
    sources, dataset, samples = images_of(data, preferred="train", on_error=on_error)
    sources = list(sources)
    step = max(-(-len(sources) // MOST_IMAGES), 1)
    feeds = {index * step: preprocess(card, [pixels]) for index, _, pixels in decode_each(sources[::step], on_error)}
    expect(feeds, "calibration", "at least one readable image", "none")
    labelled, score = [samples[index] for index in feeds] if samples else [], None
    if dataset and any((~sample.ignored).any() for sample in labelled):
        try:
            score = partial(metrics.score, labelled, classes=dataset.classes, label_map=dataset.label_map(card.classes))
        except InputError:
            logger.info("%s has other classes than the model, so its labels are not used.", dataset.source)
    return TrialImages(list(feeds.values()), score)
