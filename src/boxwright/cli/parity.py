"""`boxwright parity`."""

import json
from argparse import Namespace

from boxwright.cli.arguments import given
from boxwright.cli.skipped import Skipped
from boxwright.export import check_parity


def run(arguments: Namespace, skipped: Skipped) -> int:
    options = given(arguments, "split", "score_threshold", "iou_threshold", "weights", "device")
    report = check_parity(arguments.reference, arguments.model, arguments.data, on_error=skipped, **options)
    print(json.dumps({**report.to_record(), "errors": list(skipped.messages)}) if arguments.json else report)
    return int(not report)
