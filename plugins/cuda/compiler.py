"""Everything that needs Triton itself: compiling a plan to PTX, and interpreting it without a GPU."""

import json
import os
import subprocess
import sys
from dataclasses import astuple
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from boxwright.errors import expect
from boxwright.plugins.cuda.merge import merge_buckets
from boxwright.plugins.cuda.plan import ALIGNMENT, Plan, Tiling
from boxwright.plugins.cuda.program import Kernel, Program
from boxwright.plugins.cuda.scan import scan_sites
from boxwright.plugins.cuda.select import select_candidates
from boxwright.plugins.cuda.suppress import suppress_bucket
from boxwright.plugins.spec import OperatorSpec

KERNELS = {kernel.__name__: kernel for kernel in (scan_sites, select_candidates, suppress_bucket, merge_buckets)}
# Triton decides when it is imported, from TRITON_INTERPRET.
INTERPRETING = not isinstance(scan_sites, triton.JITFunction)
# The oldest PTX that knows each GPU, by the highest SM that it serves. Triton's default is too new for JetPack 6.
PTX_VERSIONS = {90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


def compile_plan(plan: Plan, sm: int) -> Program:
    """PTX for a GPU of compute capability `sm`, such as 87. It needs no GPU, and Triton caches it on disk."""
    expect(sm >= 75, "GPU", "compute capability 7.5 or later", sm / 10)
    if INTERPRETING:
        return _compile_in_child(plan, sm)
    levels = len(plan.spec.levels)
    signature = {
        "box_heads": ("i64",) * levels,
        "score_heads": ("*fp16" if plan.half_scores else "*fp32",) * levels,
        "inputs": ("i64",) * 4,
        "outputs": ("i64",) * 4,
        "C": "constexpr",
    }
    aligned = {(1, level): [["tt.divisibility", ALIGNMENT]] for level in range(levels)}
    options = {
        "ptx_version": next((version for highest, version in PTX_VERSIONS.items() if sm <= highest), None),
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "num_stages": 1,  # No software pipelining, which would move workspace loads across barriers.
    }
    kernels = []
    for launch in plan.launches:
        source = ASTSource(KERNELS[launch.kernel], signature, {"C": plan.constants}, aligned)
        built = triton.compile(source, GPUTarget("cuda", sm, 32), {**options, "num_warps": launch.warps})
        kernels.append(
            Kernel(launch.kernel, launch.programs, 32 * launch.warps, built.metadata.shared, built.asm["ptx"])
        )
    return Program(sm, plan.half_boxes, plan.half_scores, plan.constants.workspace, tuple(kernels))


def interpret(plan: Plan, batch: int, arguments: tuple[Any, ...]) -> None:
    """Run the plan on host memory, in Triton's interpreter."""
    with np.errstate(all="ignore"):  # As on a GPU, infinities and NaN are ordinary values.
        for launch in plan.launches:
            KERNELS[launch.kernel][launch.programs, batch](*arguments, plan.constants)


def _compile_in_child(plan: Plan, sm: int) -> Program:
    """A process that interprets cannot also compile."""
    request = json.dumps([plan.spec.to_json(), plan.half_boxes, plan.half_scores, astuple(plan.tiling), sm])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return Program.from_json(subprocess.check_output([sys.executable, "-m", __name__, request], env=environment))


if __name__ == "__main__":
    spec, half_boxes, half_scores, tiling, sm = json.loads(sys.argv[1])
    print(compile_plan(Plan(OperatorSpec.from_json(spec), half_boxes, half_scores, Tiling(*tiling)), sm).to_json())
