"""No kernel writes past its region of the workspace. A memory checker cannot tell, as all share one allocation."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest

from boxwright.plugins import Level, OperatorSpec, Outputs
from boxwright.plugins.cuda import driver, operator
from boxwright.plugins.cuda.plan import Constants, Plan, kernel_arguments
from tests.gpu.device_array import DeviceArray
from tests.plugins.cases import assert_exact, make_case
from tests.plugins.test_cuda import SMALL_BLOCKS

pytestmark = pytest.mark.gpu
REGIONS = Constants._fields[Constants._fields.index("level_lengths") : -1]
GAP, JUNK = 4096, 0x5A  # bytes, and the value of each
# One level, so that its pool ends where the region does. Its 30 sites have 3 groups of 16 classes each.
SPEC = OperatorSpec((Level(5, 6, 1, 8.0),), 48, "yolo", "product", True, "stretch", (40, 48), nms_top_k=64)
TILING = replace(SMALL_BLOCKS, depth=4, level_groups=90)


class GappedPlan(Plan):
    """A plan whose workspace has an unused gap after each region."""

    @cached_property
    def constants(self):
        packed = Plan(self.spec, tiling=self.tiling).constants
        names = (*REGIONS, "workspace")
        return packed._replace(**{name: getattr(packed, name) + index * GAP for index, name in enumerate(names)})


PLAN = GappedPlan(SPEC, tiling=TILING)


def run(case):
    """The outputs, and for each region its bytes and those of the gap after it."""
    inputs = [DeviceArray(array) for array in (*case.heads, *case[2:])]
    outputs = [DeviceArray(np.empty(*layout)) for layout in SPEC.output_layout(1)]
    workspace = DeviceArray(np.full(PLAN.constants.workspace, JUNK, np.uint8))
    addresses = ([array.address for array in group] for group in (inputs, outputs))
    kernels = operator.load(PLAN, driver.gpu())
    with driver.gpu().current():
        stream = driver.Stream()
        kernels.launch(1, kernel_arguments(SPEC, *addresses, workspace.address), stream.handle)
        stream.wait()
    parts = np.split(workspace.to_host(), [getattr(PLAN.constants, name) for name in REGIONS[1:]])
    regions = {name: (part[:-GAP], part[-GAP:]) for name, part in zip(REGIONS, parts, strict=True)}
    return Outputs(*(array.to_host() for array in outputs)), regions


def case_of(scores):
    """A case with these `[classes, sites]` scores, in which no box suppresses another."""
    case = make_case(SPEC, score=0.0, iou=1.0)
    case.heads[0][0, 4] = 1  # objectness
    case.heads[0][0, 5:] = scores.reshape(-1, 5, 6)
    return case


def random_scores(seed):
    """Each group draws from a few values, so that many tie. Scores past 1 are clamped, and tie in another order."""
    random = np.random.default_rng(seed)
    values = random.choice([0, 0.25, 0.5, 0.5000001, 1, 2, np.inf, np.nan], random.integers(1, 5))
    scores = random.choice(values, (3, 16, 30))
    return np.where(random.random((3, 1, 30)) < random.choice([0.1, 0.7, 1]), scores, 0)


@pytest.mark.parametrize("seed", range(24))
def test_no_region_is_overrun(seed):
    case = case_of(random_scores(seed))
    outputs, regions = run(case)
    assert [name for name, (_, gap) in regions.items() if (gap != JUNK).any()] == []
    assert_exact(case, outputs)


@pytest.mark.parametrize(
    ("region", "scores", "least_keys"),
    [
        # Every candidate ties, so all of the best 64 groups are read again, but for the part past the floor.
        ("pooled_keys", np.full((48, 30), 0.5), 63 * 16),
        ("crowded_keys", np.full((48, 30), 0.5), 90),
        # Only odd classes score, so the last bucket gets the whole top k, and keeps it.
        ("bucket_keys", np.arange(48).repeat(30) % 2, 64),
        ("kept_keys", np.arange(48).repeat(30) % 2, 64),
    ],
)
def test_the_fullest_lists_fit(region, scores, least_keys):
    case = case_of(scores)
    outputs, regions = run(case)
    used, gap = regions[region]
    assert (used.reshape(-1, 8) != JUNK).any(1).sum() >= least_keys
    assert (gap == JUNK).all()
    assert_exact(case, outputs)
