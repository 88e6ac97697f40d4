"""Everything that needs Triton itself: compiling a plan to PTX, and interpreting it without a GPU."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from boxwright.errors import expect
from boxwright.plugins.cuda.merge import merge_buckets
from boxwright.plugins.cuda.plan import ALIGNMENT, Constants, Launch, Plan
from boxwright.plugins.cuda.program import Kernel, Program
from boxwright.plugins.cuda.scan import scan_sites
from boxwright.plugins.cuda.select import select_candidates
from boxwright.plugins.cuda.suppress import suppress_bucket

T = TypeVar("T")
KERNELS = {kernel.__name__: kernel for kernel in (scan_sites, select_candidates, suppress_bucket, merge_buckets)}
# Triton decides when it is imported, from TRITON_INTERPRET.
INTERPRETING = not isinstance(scan_sites, triton.JITFunction)
# The oldest PTX that knows each GPU, by the highest SM that it serves. Triton's default is too new for JetPack 6.
PTX_VERSIONS = {90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


def compile_plan(plan: Plan, sm: int) -> Program:
    """PTX for a GPU of compute capability `sm`, such as 87. It needs no GPU, and Triton caches it on disk."""
    if INTERPRETING:
        return in_compiling_process(compile_plan, plan, sm)
    levels = len(plan.spec.levels)
    signature = {
        "box_heads": ("i64",) * levels,
        "score_heads": ("*fp16" if plan.half_scores else "*fp32",) * levels,
        "inputs": ("i64",) * 4,
        "outputs": ("i64",) * 4,
        "C": "constexpr",
    }
    # Triton 3.6 does not take a constant's attributes to be constants themselves.
    constants = Constants._make(
        tl.tuple([*map(tl.constexpr, value)]) if isinstance(value, tuple) else tl.constexpr(value)
        for value in plan.constants
    )
    aligned = {(1, level): [["tt.divisibility", ALIGNMENT]] for level in range(levels)}
    kernels = (
        compile_kernel(ASTSource(KERNELS[launch.kernel], signature, {"C": constants}, aligned), launch, sm)
        for launch in plan.launches
    )
    return Program(sm, plan.half_boxes, plan.half_scores, plan.constants.workspace, tuple(kernels))


def compile_kernel(source: ASTSource, launch: Launch, sm: int) -> Kernel:
    """With IEEE arithmetic: nothing fused, and no subnormal flushed."""
    expect(sm >= 75, "GPU", "compute capability 7.5 or later", sm / 10)
    options = {
        "ptx_version": next((version for highest, version in PTX_VERSIONS.items() if sm <= highest), None),
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "num_stages": 1,  # No software pipelining, which would move workspace loads across barriers.
        "num_warps": launch.warps,
    }
    built = triton.compile(source, GPUTarget("cuda", sm, 32), options)
    return Kernel(launch.kernel, launch.programs, 32 * launch.warps, built.metadata.shared, built.asm["ptx"])


def interpret(plan: Plan, batch: int, arguments: tuple[Any, ...]) -> None:
    """Run the plan on host memory, in Triton's interpreter."""
    with np.errstate(all="ignore"):  # As on a GPU, infinities and NaN are ordinary values.
        for launch in plan.launches:
            KERNELS[launch.kernel][launch.programs, batch](*arguments, plan.constants)


def in_compiling_process(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in a child process, as one that interprets cannot also compile."""
    script = "import pickle, sys; call = pickle.load(sys.stdin.buffer); pickle.dump(call(), sys.stdout.buffer)"
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    call = pickle.dumps(partial(function, *arguments))
    result: T = pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=call, env=environment))
    return result
