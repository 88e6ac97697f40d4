"""PTX instructions against NumPy. On a real GPU, they show that the simulator is held to the right answers."""

import numpy as np
import pytest

from boxwright.plugins.cuda import driver
from tests.gpu.snippets import run_snippet

pytestmark = pytest.mark.gpu
COUNT = 2048
LANE = np.arange(32, dtype=np.int32)


def samples(dtype, seed):
    """Random bits, small numbers and each type's edges, in a random order."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        edges = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 65504]
        values[:600] = random.integers(-40, 40, 600) / 4
    else:
        edges = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        values[:600] = random.integers(-70, 70, 600).astype(dtype)
    values[600:900] = random.choice(np.array(edges, dtype), 300)
    return random.permutation(values)


def exactly(function, dtype):
    """`function` on Python's integers, wrapped to `dtype`."""
    size = np.dtype(dtype).itemsize

    def apply(*columns):
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return np.array([function(*row) % 256**size for row in rows], f"u{size}").view(dtype)

    return apply


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def saturated(rounded, dtype):
    limits = np.iinfo(dtype)
    return lambda a: np.array([int(min(max(x, limits.min), limits.max)) for x in rounded(a).tolist()], dtype)


def without_nan(a):
    return np.where(np.isnan(a), a.dtype.type(0), a)


def by_halves(function):
    return lambda a, b: function(a.view("f2"), b.view("f2"))


AS_NUMBER = "selp.b32 %r0, 1, 0, %p0;"
# The PTX, the types of its inputs, and what it computes
ARITHMETIC = [
    ("add.s16 %h0, %h1, %h2;", "i2 i2", np.add),
    ("mad.lo.s32 %r0, %r1, %r2, %r3;", "i4 i4 i4", lambda a, b, c: a * b + c),
    ("mad.wide.s32 %d0, %r1, %r2, %d3;", "i4 i4 i8", lambda a, b, c: a.astype("i8") * b + c),
    ("mul.wide.u16 %r0, %h1, %h2;", "u2 u2", lambda a, b: a.astype("u4") * b),
    ("mul.hi.u32 %r0, %r1, %r2;", "u4 u4", exactly(lambda a, b: a * b >> 32, "u4")),
    ("mul.hi.s64 %d0, %d1, %d2;", "i8 i8", exactly(lambda a, b: a * b >> 64, "i8")),
    ("mul.hi.u64 %d0, %d1, %d2;", "u8 u8", exactly(lambda a, b: a * b >> 64, "u8")),
    ("or.b32 %r2, %r2, 1; div.s32 %r0, %r1, %r2;", "i4 i4", exactly(lambda a, b: truncated(a, b | 1), "i4")),
    ("or.b64 %d2, %d2, 1; rem.u64 %d0, %d1, %d2;", "u8 u8", lambda a, b: a % (b | np.uint64(1))),
    ("min.u64 %d0, %d1, %d2;", "u8 u8", np.minimum),
    ("max.s64 %d0, %d1, %d2;", "i8 i8", np.maximum),
    ("shl.b32 %r0, %r1, %r2;", "u4 u4", exactly(lambda a, b: a << min(b, 32), "u4")),
    ("shr.s32 %r0, %r1, %r2;", "i4 u4", exactly(lambda a, b: a >> b, "i4")),
    ("shr.u64 %d0, %d1, %r2;", "u8 u4", exactly(lambda a, b: a >> b, "u8")),
    ("shf.l.wrap.b32 %r0, %r1, %r2, %r3;", "u4 u4 u4", exactly(lambda a, b, c: (b << 32 | a) << c % 32 >> 32, "u4")),
    ("bfe.s32 %r0, %r1, 5, 8;", "i4", lambda a: (a >> 5).astype("i1").astype("i4")),
    ("bfi.b32 %r0, %r1, %r2, 8, 4;", "u4 u4", exactly(lambda a, b: b & ~0xF00 | (a & 15) << 8, "u4")),
    ("popc.b64 %r0, %d1;", "u8", exactly(int.bit_count, "u4")),
    ("clz.b32 %r0, %r1;", "u4", exactly(lambda a: 32 - a.bit_length(), "u4")),
    ("bfind.u64 %r0, %d1;", "u8", exactly(lambda a: a.bit_length() - 1, "u4")),
    ("brev.b32 %r0, %r1;", "u4", exactly(lambda a: int(f"{a:032b}"[::-1], 2), "u4")),
    ("prmt.b32 %r0, %r1, %r2, 0x8840U;", "i1 u1", exactly(lambda a, b: a >> 7 << 16 | b << 8 | a & 255, "u4")),
    ("mov.b32 {%h2, %h3}, %r1; mov.b32 %r0, {%h3, %h2};", "u4", exactly(lambda a: a << 16 | a >> 16, "u4")),
    (f"setp.lt.u64 %p0, %d1, %d2; {AS_NUMBER}", "u8 u8", lambda a, b: (a < b).astype("i4")),
    (f"setp.ne.f32 %p0, %r1, %r2; {AS_NUMBER}", "f4 f4", lambda a, b: ((a < b) | (a > b)).astype("i4")),
    (f"setp.leu.f16 %p0, %h1, %h2; {AS_NUMBER}", "f2 f2", lambda a, b: (~(a > b)).astype("i4")),
    (f"setp.gt.f16x2 %p1|%p0, %r1, %r2; {AS_NUMBER}", "u4 u4", by_halves(lambda a, b: (a > b)[1::2].astype("i4"))),
    ("add.rn.f32 %r0, %r1, %r2;", "f4 f4", np.add),
    ("mul.rn.f32 %r0, %r1, %r2;", "f4 f4", np.multiply),
    ("div.rn.f32 %r0, %r1, %r2;", "f4 f4", np.divide),
    ("div.rn.f64 %d0, %d1, %d2;", "f8 f8", np.divide),
    ("max.f32 %r0, %r1, %r2;", "f4 f4", lambda a, b: np.where(np.isnan(a) | (b > a), b, a)),
    ("copysign.f32 %r0, %r1, %r2;", "f4 f4", lambda a, b: np.copysign(b, a)),
    ("sub.rn.f16 %h0, %h1, %h2;", "f2 f2", np.subtract),
    ("cvt.f32.f16 %r0, %h1;", "f2", lambda a: a.astype("f4")),
    ("cvt.rn.f16.f32 %h0, %r1;", "f4", lambda a: a.astype("f2")),
    ("cvt.rn.f32.f64 %r0, %d1;", "f8", lambda a: a.astype("f4")),
    ("cvt.rn.f32.s64 %r0, %d1;", "i8", lambda a: a.astype("f4")),
    ("cvt.rn.f64.u64 %d0, %d1;", "u8", lambda a: a.astype("f8")),
    ("cvt.rmi.f32.f32 %r0, %r1;", "f4", np.floor),
    ("cvt.s64.s16 %d0, %h1;", "i2", lambda a: a.astype("i8")),
    ("cvt.rni.s32.f32 %r0, %r1;", "f4", saturated(lambda a: np.rint(without_nan(a)), "i4")),
    ("cvt.rzi.s64.f32 %d0, %r1;", "f4", saturated(lambda a: np.trunc(np.where(np.isnan(a), -np.inf, a)), "i8")),
]


@pytest.mark.parametrize(("body", "types", "function"), ARITHMETIC, ids=[row[0] for row in ARITHMETIC])
def test_arithmetic(body, types, function):
    columns = [samples(dtype, seed) for seed, dtype in enumerate(types.split())]
    with np.errstate(all="ignore"):
        expected = function(*columns)
    np.testing.assert_array_equal(run_snippet(body, *columns, dtype=expected.dtype), expected)


@pytest.mark.parametrize(
    ("body", "types", "function"),
    [
        ("sub.rn.f32.f16 %r0, %h1, %r2;", "f2 f4", np.subtract),
        ("max.f32 %r0, %r1, %r2, %r3;", "f4 f4 f4", lambda a, b, c: np.fmax(np.fmax(a, b), c)),
        ("mul.rn.f32x2 %d0, %d1, %d2;", "u8 u8", lambda a, b: a.view("f4") * b.view("f4")),
    ],
)
def test_arithmetic_of_blackwell(body, types, function, simulated):
    require_target(100, simulated)
    columns = [samples(dtype, seed) for seed, dtype in enumerate(types.split())]
    with np.errstate(all="ignore"):
        expected = function(*columns)
    found = run_snippet(body, *columns, dtype=f"u{columns[1].itemsize}", target=100)
    np.testing.assert_array_equal(found.view("f4"), expected)


def require_target(target, simulated):
    if simulated:
        simulated.sm = 120
    elif driver.gpu().sm < target:
        pytest.skip(f"needs compute capability {target / 10}")


ODD = "and.b32 %r4, %r1, 1; setp.ne.b32 %p1, %r4, 0;"
FILL_TILE = "mad.lo.s32 %r4, %thread, 4, %tile; st.shared.b32 [%r4], %r1; bar.sync 0;"
LINE = "mad.lo.s32 %r5, %thread, 16, %tile;"
# The PTX, the oldest target that has it, and what it makes of a warp's 32 values
ACROSS_LANES = [
    ("shfl.sync.bfly.b32 %r0, %r1, 5, 31, -1;", 75, lambda a: a[LANE ^ 5]),
    ("shfl.sync.up.b32 %r0, %r1, 3, 0, -1;", 75, lambda a: a[np.where(LANE < 3, LANE, LANE - 3)]),
    ("shfl.sync.down.b32 %r0, %r1, 3, 31, -1;", 75, lambda a: a[np.where(LANE > 28, LANE, LANE + 3)]),
    ("shfl.sync.idx.b32 %r0, %r1, 2, 0x181f, -1;", 75, lambda a: a[LANE // 8 * 8 + 2]),
    (f"{ODD} vote.sync.ballot.b32 %r0, %p1, -1;", 75, lambda a: ((a & 1) << LANE).sum(dtype="i4")),
    ("redux.sync.min.s32 %r0, %r1, -1;", 80, np.min),
    ("redux.sync.max.u32 %r0, %r1, -1;", 80, lambda a: a.view("u4").max().view("i4")),
    (f"{FILL_TILE} {LINE} ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [%r5];", 75, lambda a: a),
    (
        f"{FILL_TILE} {LINE} ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {{%r0}}, [%r5];",
        75,
        lambda a: a.view("i2").reshape(8, 8).T.ravel().view("i4"),
    ),
    (
        f"{LINE} stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r5], {{%r2, %r1}}; bar.sync 0;"
        "mad.lo.s32 %r4, %thread, 4, %tile; ld.shared.b32 %r0, [%r4+128];",
        90,
        lambda a: a,
    ),
    (
        f"{FILL_TILE} atom.shared.add.u32 %r5, [%tile], %r1; bar.sync 0; ld.shared.b32 %r0, [%tile];",
        75,
        lambda a: np.append(a, a[0]).sum(dtype="i4"),
    ),
    (  # The odd lanes take a path that lies after the place where the two paths meet.
        f"{ODD} @%p1 bra AWAY; BACK: shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1; bra END;"
        "AWAY: not.b32 %r1, %r1; bra BACK; END:",
        75,
        lambda a: np.where(a & 1, ~a, a)[LANE ^ 1],
    ),
]


@pytest.mark.parametrize(("body", "target", "function"), ACROSS_LANES)
def test_across_lanes(body, target, function, simulated):
    require_target(target, simulated)
    values = samples("i4", 0)[:32]
    np.testing.assert_array_equal(run_snippet(body, values, target=target), function(values))
