"""`boxwright eval`."""

import json
import logging
from argparse import Namespace

from tqdm import tqdm

from boxwright import metrics
from boxwright.cli.arguments import DETECTOR_OPTIONS, given
from boxwright.cli.data import read_and_note
from boxwright.runtime import Detector


def run(arguments: Namespace) -> int:
    defaults = {"score_threshold": metrics.SCORE_THRESHOLD, "iou_threshold": metrics.IOU_THRESHOLD}
    detector = Detector(arguments.model, **{**defaults, **given(arguments, *DETECTOR_OPTIONS)})
    dataset = read_and_note(arguments.data)
    split, samples = dataset.split(arguments.split)
    label_map = dataset.label_map(detector.classes)
    logging.getLogger("boxwright").info("Scoring the split %s, of %d images.", split, len(samples))
    results = detector.stream(sample.path for sample in samples)
    found = [
        result.detections for result in tqdm(results, total=len(samples), unit=" images", leave=False, disable=None)
    ]
    scores = metrics.score(samples, found, dataset.classes, label_map)
    print(json.dumps({**scores.to_record(), "split": split, "backend": detector.backend}) if arguments.json else scores)
    return 0
