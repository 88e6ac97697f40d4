"""`boxwright engine`."""

from argparse import Namespace

from boxwright.cli.arguments import given
from boxwright.export import build_engine, check_parity
from boxwright.export.images import images_of
from boxwright.runtime.backends.engine import why_not_runnable


def run(arguments: Namespace) -> int:
    images = images_of(arguments.data).sources
    engine = build_engine(
        arguments.model, arguments.output, **given(arguments, "mode", "max_batch", "workspace_mb", "sm")
    )
    print(f"Wrote {arguments.output}, {engine.summary}.")
    if reason := why_not_runnable(engine):
        print(
            f"It is not checked against {arguments.model} here, as {reason}: run `boxwright parity` where it can run."
        )
        return 0
    report = check_parity(arguments.model, arguments.output, images)
    print(report)
    return int(not report)
