"""`boxwright engine`."""

from argparse import Namespace
from typing import Any

import numpy as np

from boxwright.cli.arguments import given
from boxwright.datasets.shapes import draw_shapes
from boxwright.export import build_engine, check_parity
from boxwright.export.parity import images_of
from boxwright.runtime.backends.engine import why_not_runnable


def run(arguments: Namespace) -> int:
    images: list[Any] = [draw_shapes(np.random.default_rng(seed))[0] for seed in range(8)]
    if arguments.data:
        images = [image for _, image in images_of(arguments.data)]
    engine = build_engine(arguments.model, arguments.output, **given(arguments, "mode", "max_batch", "sm"))
    print(f"Wrote {arguments.output}, {engine.summary}.")
    if reason := why_not_runnable(engine):
        print(
            f"It is not checked against {arguments.model} here, as {reason}: run `boxwright parity` where it can run."
        )
        return 0
    report = check_parity(arguments.model, arguments.output, images)
    print(report)
    return int(not report)
