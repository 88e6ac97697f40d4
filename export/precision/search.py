"""Lowering as much of a network's precision as its budget allows.

All layers are tried first. If that costs too much, each layer's harm is measured alone, and the most harmful stay in
higher precision until the cost is within budget. FP16 is settled first, and INT8 on top of it.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from tqdm import tqdm

from boxwright import metrics
from boxwright.export.precision.budget import BUDGETS, Budget, Cost, OverBudgetError
from boxwright.export.precision.calibrate import choose_scales
from boxwright.export.precision.rewrite import Rewriter
from boxwright.export.precision.trial_images import TrialImages
from boxwright.export.surgery import complete
from boxwright.runtime import Detections, ModelCard
from boxwright.runtime.backends import LoadOptions
from boxwright.runtime.backends.onnx_runtime import CpuBackend, open_session
from boxwright.runtime.detections import unpad
from boxwright.runtime.emulate import emulate_half
from boxwright.runtime.onnx_file import OnnxFile
from boxwright.runtime.preprocess import normalise

SENSITIVITY_IMAGES = 6
LEAST_SHARE = 0.5  # of the convolutions' multiply-adds, for a model to be worth its name
INT8_SHARES = (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, LEAST_SHARE)


@dataclass(frozen=True)
class PrecisionReport:
    precision: str
    images: int
    cost: Cost
    share: float  # of the convolutions' multiply-adds that are in this precision
    left: Mapping[str, str]  # each layer that stays in a higher precision, and which

    def __str__(self) -> str:
        lines = [
            f"{self.share:.0%} of convolution multiply-adds are {self.precision}. On {self.images} images, {self.cost}."
        ]
        for higher in sorted(set(self.left.values())):
            lines.append(f"Left in {higher}: {', '.join(name for name in self.left if self.left[name] == higher)}.")
        return "\n".join(lines)


class Search:
    def __init__(self, network: onnx.ModelProto, card: ModelCard, images: TrialImages) -> None:
        self._rewriter, self._card, self._feeds, self._score = Rewriter(network), card, images.feeds, images.score
        self._expected = self._detect(self._rewriter.network) or []
        if not self._expected:
            raise OverBudgetError("The FP32 model itself gives values that are not finite.")
        self._expected_map = self._score(self._expected).map if self._score else 0
        self._work = {name: work for name, (_, work) in self._rewriter.convolutions.items()}

    def run(self, precision: str, budget: Budget) -> tuple[onnx.ModelProto, PrecisionReport]:
        """The lowered network, or an error if too little of it can be lowered within `budget`."""
        layers = self._rewriter.half_layers
        half, cost = self._settle_half(budget if precision == "fp16" else BUDGETS["fp16"].changed(map_loss=1))
        int8: dict[str, float] = {}
        if precision == "int8":
            int8, cost = self._settle_int8(half, budget)
        share = self._share(int8 if precision == "int8" else half)
        if not cost.within(budget) or share < LEAST_SHARE:
            raise OverBudgetError(
                f"No {precision} model keeps to agreement {budget.agreement} and mAP loss {budget.map_loss} "
                f"(with {share:.0%} of the multiply-adds in {precision}, {cost}): use a higher precision or budget."
            )
        left = {name: "fp16" for name in self._work if precision == "int8" and name not in int8}
        left |= {name: "fp32" for name in layers if name not in half and name not in int8}
        titled = {self._rewriter.titles[name]: higher for name, higher in left.items()}
        return self._rewriter.lower(half, int8), PrecisionReport(precision, len(self._feeds), cost, share, titled)

    def _settle_half(self, budget: Budget) -> tuple[set[str], Cost]:
        layers, exempt = self._rewriter.half_layers, 0
        cost = self._cost(layers, {})
        if not cost.within(budget):
            harm = self._harm({name: ({name}, {}) for name in layers})
            layers = sorted(layers, key=lambda name: -harm[name])
            while not cost.within(budget) and self._share(layers[exempt:]) >= LEAST_SHARE and exempt < len(layers):
                exempt = max(2 * exempt, sum(map(math.isinf, harm.values())), 1)
                cost = self._cost(layers[exempt:], {})
        return set(layers[exempt:]), cost

    def _settle_int8(self, half: set[str], budget: Budget) -> tuple[dict[str, float], Cost]:
        sources = {name: source for name, (source, _) in self._rewriter.convolutions.items()}
        scales = choose_scales(self._rewriter.network, sorted(set(sources.values())), self._inputs(len(self._feeds)))
        int8 = {name: scales[source] for name, source in sources.items()}
        cost = self._cost(half, int8)
        if not cost.within(budget):
            harm = self._harm({name: ((), {name: scale}) for name, scale in int8.items()})
            worst_first = sorted(int8, key=lambda name: -harm[name] / self._work[name])
            for share in INT8_SHARES[1:]:
                before = len(int8)
                for name in worst_first:
                    if name in int8 and self._share(int8.keys() - {name}) >= share:
                        del int8[name]
                    elif name in int8:
                        break
                cost = self._cost(half, int8) if len(int8) < before else cost
                if cost.within(budget):
                    break
        return int8, cost

    def _share(self, layers: Collection[str]) -> float:
        return sum(self._work.get(name, 0) for name in layers) / max(sum(self._work.values()), 1)

    def _cost(self, half: Collection[str], int8: Mapping[str, float]) -> Cost:
        found = self._detect(self._rewriter.lower(set(half), int8))
        if found is None:
            return Cost(0.0, None)
        loss = self._expected_map - self._score(found).map if self._score else None
        return Cost(metrics.agreement(self._expected, found), loss)

    def _detect(self, network: onnx.ModelProto) -> list[Detections] | None:
        """As `Detector` would on a CPU. None if a head overflows."""
        backend = CpuBackend(
            OnnxFile.of(complete(network, replace(self._card, precision="fp16")), "The model"), LoadOptions()
        )
        thresholds, found = self._card.operator.thresholds(metrics.SCORE_THRESHOLD, metrics.IOU_THRESHOLD), []
        for feed in tqdm(self._feeds, "Measuring", leave=False, delay=1, disable=None):
            _, heads, outputs = backend.stages(*feed, thresholds)
            if not all(np.isfinite(head).all() for head in heads or ()):
                return None
            found += unpad(outputs)
        return found

    def _harm(self, trials: Mapping[str, tuple[Collection[str], Mapping[str, float]]]) -> dict[str, float]:
        """For each trial, the mean squared error that it puts on the heads."""
        inputs = list(self._inputs(SENSITIVITY_IMAGES))

        def heads(half: Collection[str], int8: Mapping[str, float]) -> Any:
            network = self._rewriter.lower(half, int8)
            emulate_half(network)
            session, name = open_session(network), network.graph.input[0].name
            return np.concatenate([head.ravel() for values in inputs for head in session.run(None, {name: values})])

        expected, harm = heads((), {}).astype(np.float64), {}
        for name, trial in tqdm(trials.items(), "Ranking layers", leave=False, disable=None):
            harm[name] = float(np.nan_to_num(np.square(heads(*trial) - expected).mean(), nan=math.inf, posinf=math.inf))
        return harm

    def _inputs(self, count: int) -> Iterator[Any]:
        """Up to about `count` normalised images, spread over all of them."""
        return (normalise(self._card, images) for images, _ in self._feeds[:: max(len(self._feeds) // count, 1)])
