"""What an opcode such as `setp.lt.f32` means. A name, modifier or type that is not listed here is refused."""

from functools import cache
from typing import NamedTuple

from tests.simulator.ptx.syntax import InvalidPtx
from tests.simulator.ptx.table import EQUAL, GREATER, LESS, UNORDERED, Kind, Mode, Op

TYPES = {"pred": (Kind.UNSIGNED, 1), "f16x2": (Kind.FLOAT, 16), "f32x2": (Kind.FLOAT, 32)}
TYPES |= {f"f{bits}": (Kind.FLOAT, bits) for bits in (16, 32, 64)}
TYPES |= {f"s{bits}": (Kind.SIGNED, bits) for bits in (8, 16, 32, 64)}
TYPES |= {f"{letter}{bits}": (Kind.UNSIGNED, bits) for letter in "ub" for bits in (8, 16, 32, 64)}
TYPES |= {"s16x2": (Kind.SIGNED, 16), "u16x2": (Kind.UNSIGNED, 16)}

ORDERED = {"lt": LESS, "eq": EQUAL, "gt": GREATER, "le": LESS | EQUAL, "ge": GREATER | EQUAL, "ne": LESS | GREATER}
COMPARISONS = ORDERED | {f"{name}u": outcomes | UNORDERED for name, outcomes in ORDERED.items()}
COMPARISONS |= {"nan": UNORDERED, "num": LESS | EQUAL | GREATER}
COMBINERS = "add min max and or xor"
# One warp runs at a time, and memory has no caches, so scopes, orderings and hints change nothing.
ORDERING = "relaxed acquire release acq_rel sc volatile cta gpu gl sys"
ACCESS = f"global shared shared::cta {ORDERING} nc ca cg cs cv wb wt L1::evict_first L1::evict_last"
MATRIX = "sync aligned m8n8 x1 x2 x4 trans shared shared::cta"
# Each opcode, with the modifiers that it may have
MODIFIERS = {
    **dict.fromkeys(("mov", "selp", "rem", "abs", "neg", "and", "or", "xor", "not", "shl", "shr"), ""),
    **dict.fromkeys(("bfe", "bfi", "popc", "clz", "brev", "prmt", "copysign", "ret"), ""),
    **{"add": "rn", "sub": "rn", "mul": "rn lo hi wide", "mad": "lo wide", "div": "rn", "rcp": "rn", "sqrt": "rn"},
    **{"min": "NaN", "max": "NaN", "ex2": "approx", "lg2": "approx", "shf": "l r wrap", "bfind": "shiftamt"},
    **{"cvt": "rn rni rzi rmi rpi", "setp": " ".join(COMPARISONS), "bra": "uni", "brx": "idx uni"},
    **{"ld": f"{ACCESS} v2 v4 param param::entry", "st": f"{ACCESS} v2 v4", "ldmatrix": MATRIX, "stmatrix": MATRIX},
    **{"atom": f"{ACCESS} {COMBINERS} exch cas", "red": f"{ACCESS} {COMBINERS}", "redux": f"sync {COMBINERS}"},
    **{"shfl": "sync up down bfly idx", "vote": "sync ballot any all", "fence": ORDERING, "membar": ORDERING},
    **{"bar": "sync warp cta", "barrier": "sync cta aligned"},
}
RENAMED = {"red": Op.ATOM, "barrier": Op.BAR, "fence": Op.NOP, "membar": Op.NOP, "brx": Op.BRA}
# How many sources each instruction reads, where that is not two
SOURCES = dict.fromkeys((Op.NOP, Op.RET, Op.BAR, Op.SYNCWARP), 0)
SOURCES |= dict.fromkeys((Op.MOV, Op.CVT, Op.ABS, Op.NEG, Op.NOT, Op.POPC, Op.CLZ, Op.BREV, Op.BFIND), 1)
SOURCES |= dict.fromkeys((Op.EX2, Op.LG2, Op.RCP, Op.SQRT), 1)
SOURCES |= dict.fromkeys((Op.SELP, Op.MAD, Op.SHF, Op.BFE, Op.PRMT), 3) | dict.fromkeys((Op.BFI, Op.SHFL), 4)


class Opcode(NamedTuple):
    """The first six fields start a row."""

    op: Op
    mode: int
    kind: Kind
    bits: int
    result_kind: Kind
    result_bits: int
    paired: bool  # whether the result holds two values, as f16x2 does
    words: frozenset[str]


@cache
def decode(opcode):
    name, *words = opcode.split(".")
    types = [word for word in words if word in TYPES]
    modifiers = [word for word in words if word not in TYPES]
    if name not in MODIFIERS or not set(modifiers) <= set(MODIFIERS[name].split()):
        raise InvalidPtx(f"The simulator does not know the instruction {opcode}.")
    op, mode = RENAMED.get(name) or Op[name.upper()], Mode.PLAIN
    if op in (Op.LD, Op.ST, Op.ATOM) and not any(word.startswith(("global", "shared", "param")) for word in words):
        raise InvalidPtx(f"The simulator does not know the generic addresses of {opcode}.")
    for word in modifiers:
        if op == Op.SETP:
            mode = COMPARISONS[word]
        elif op in (Op.ATOM, Op.REDUX):
            mode = Op.__members__.get(word.upper(), mode)
        else:
            mode = Mode.__members__.get(word.upper(), mode)
    if len(types) > 1 and op != Op.CVT and (op not in (Op.ADD, Op.SUB) or types != ["f32", "f16"]):
        raise InvalidPtx(f"The simulator does not know the types of {opcode}.")
    types = types or ["b32"]
    (kind, bits), (result_kind, result_bits) = TYPES[types[-1]], TYPES[types[0]]
    if op in (Op.MOV, Op.SELP, Op.COPYSIGN):  # They copy bits, even a NaN's.
        kind = result_kind = Kind.UNSIGNED
    if op == Op.SETP:
        result_kind, result_bits = TYPES["pred"]
    if "wide" in words:
        result_bits *= 2
    if "hi" in words:
        op = Op.HI
    if "warp" in words:
        op = Op.SYNCWARP
    return Opcode(op, mode, kind, bits, result_kind, result_bits, types[0].endswith("x2"), frozenset([name, *words]))
