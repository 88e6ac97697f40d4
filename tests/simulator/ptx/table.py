"""The table that the assembler writes and the interpreter executes, with a row for each step of a warp.

Every operand is a register of 64 bits a lane. Literals and parameters are registers that are filled before a launch.
"""

from enum import IntEnum

import numba
import numpy as np

LANES = 32
ALL_LANES = 2**LANES - 1
NONE = -1  # in place of a register

# The names are PTX's, but for PACK (`mov` from a vector), HI (`mul.hi`) and NOP. The order makes the groups below.
Op = IntEnum(
    "Op",
    "MOV PACK SELP ADD SUB MUL HI MAD DIV REM MIN MAX ABS NEG AND OR XOR NOT SHL SHR SHF BFE BFI POPC CLZ BREV BFIND "
    "PRMT COPYSIGN SETP EX2 LG2 RCP SQRT CVT EXCH CAS "
    "LD ST ATOM NOP BRA RET "
    "LDMATRIX STMATRIX SHFL VOTE REDUX SYNCWARP BAR",
)
LAST_ARITHMETIC = Op.CAS
FIRST_COLLECTIVE = Op.LDMATRIX  # From here on, an instruction waits for all the lanes of its warp.

Kind = IntEnum("Kind", "UNSIGNED SIGNED FLOAT")
Mode = IntEnum("Mode", "PLAIN RNI RZI RMI RPI NAN TRANS UP DOWN BFLY IDX BALLOT ANY ALL L R SHIFTAMT")
# A comparison is the set of outcomes that make it true.
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8

Fault = IntEnum("Fault", "NONE OUT_OF_BOUNDS MISALIGNED DIVERGED ENDLESS", start=0)

ROW = np.dtype(
    [
        ("op", "i4"),
        ("mode", "i4"),  # a Mode; for SETP the comparison, and for ATOM and REDUX the Op that combines
        ("kind", "i4"),  # the type of the sources
        ("bits", "i4"),
        ("result_kind", "i4"),
        ("result_bits", "i4"),
        ("guard", "i4"),
        ("negated", "i4"),
        ("targets", "i4", 4),
        ("sources", "i4", 4),
        ("count", "i4"),  # the length of a vector
        ("shared", "i4"),  # whether the address is in shared memory
        ("address", "i4"),
        ("offset", "i8"),  # bytes past the address; for BRA, the row to go to
        ("statement", "i4"),  # which PTX statement the row is part of
        ("counted", "i4"),  # 1 in a statement's first row
    ],
    align=True,
)

# The first registers of every kernel
SPECIAL = ("%tid.x", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z")

# Nothing compiled here allocates, and counting references to its arrays would take most of its time.
compiled = numba.njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
