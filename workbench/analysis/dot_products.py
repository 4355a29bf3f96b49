"""The CPU's dot products: each adds the products of a few narrow pairs to every 32-bit lane.

They are declared as a user's intrinsics are: a description, and LLVM code for the processors that
have some features. The code is written for one register, and repeated for a longer vector.
"""

from __future__ import annotations

from collections.abc import Iterator

from workbench.analysis.intrinsics import Code, Intrinsic, register
from workbench.ir.dtypes import DType, bf16, f32, i8, i16, i32, u8
from workbench.ir.expr import Buffer, Expr, Load, call, cast, const
from workbench.ir.index import Index, Var
from workbench.ir.program import Block, Kernel
from workbench.ir.tree import nest

# Each of these makes %r$ from the totals %c$ and the operands %a$ and %b$, where $ numbers the
# register. All four have the type {W}, of 32-bit words. {H} has their halves, and {B} their bytes.
_BYTES = "%x$ = bitcast {W} %a$ to {B}\n%y$ = bitcast {W} %b$ to {B}\n"
_HALVES = _BYTES.replace("{B}", "{H}")
_VNNI = _BYTES + "%r$ = call {W} @llvm.x86.avx512.vpdpbusd.{bits}({W} %c$, {B} %x$, {B} %y$)\n"
_PAIRS = _HALVES + "%p$ = call {W} @{pmaddwd}({H} %x$, {H} %y$)\n%r$ = add {W} %c$, %p$\n"
# pmaddubsw would take the bytes as they are, but it saturates. Widened halves are exact.
_WIDENED = (
    _HALVES
    + """\
%xl$ = shl {H} %x$, splat (i16 8)
%yl$ = shl {H} %y$, splat (i16 8)
%xe$ = {shift} {H} %xl$, splat (i16 8)
%ye$ = ashr {H} %yl$, splat (i16 8)
%xo$ = {shift} {H} %x$, splat (i16 8)
%yo$ = ashr {H} %y$, splat (i16 8)
%e$ = call {W} @{pmaddwd}({H} %xe$, {H} %ye$)
%o$ = call {W} @{pmaddwd}({H} %xo$, {H} %yo$)
%s$ = add {W} %c$, %e$
%r$ = add {W} %s$, %o$
"""
)
_ARM_DOT = (
    _BYTES + "%r$ = call {W} @llvm.aarch64.neon.{dot}.v4i32.v16i8({W} %c$, {B} %x$, {B} %y$)\n"
)
# An unsigned a is the signed a - 128, plus 64, plus 64.
_ARM_OFFSET = (
    _BYTES
    + """\
%z$ = xor {B} %x$, splat (i8 -128)
%s$ = call {W} @llvm.aarch64.neon.sdot.v4i32.v16i8({W} %c$, {B} %z$, {B} %y$)
%t$ = call {W} @llvm.aarch64.neon.sdot.v4i32.v16i8({W} %s$, {B} splat (i8 64), {B} %y$)
%r$ = call {W} @llvm.aarch64.neon.sdot.v4i32.v16i8({W} %t$, {B} splat (i8 64), {B} %y$)
"""
)
_ARM_WIDENED = (
    _BYTES
    + """\
%xw$ = {extend} {B} %x$ to <16 x i16>
%yw$ = sext {B} %y$ to <16 x i16>
%p$ = mul <16 x i16> %xw$, %yw$
%l$ = call {H} @llvm.vector.extract.v8i16.v16i16(<16 x i16> %p$, i64 0)
%h$ = call {H} @llvm.vector.extract.v8i16.v16i16(<16 x i16> %p$, i64 8)
%s$ = call {W} @llvm.aarch64.neon.saddlp.v4i32.v8i16({H} %l$)
%t$ = call {W} @llvm.aarch64.neon.saddlp.v4i32.v8i16({H} %h$)
%u$ = call {W} @llvm.aarch64.neon.addp.v4i32({W} %s$, {W} %t$)
%r$ = add {W} %c$, %u$
"""
)
_SHIFTED_PAIRS = """\
%xl$ = shl {W} %a$, splat (i32 16)
%yl$ = shl {W} %b$, splat (i32 16)
%xe$ = ashr {W} %xl$, splat (i32 16)
%ye$ = ashr {W} %yl$, splat (i32 16)
%xo$ = ashr {W} %a$, splat (i32 16)
%yo$ = ashr {W} %b$, splat (i32 16)
%e$ = mul {W} %xe$, %ye$
%o$ = mul {W} %xo$, %yo$
%s$ = add {W} %c$, %e$
%r$ = add {W} %s$, %o$
"""
_BF16_DOT = (
    _BYTES.replace("{B}", "{BF}")
    + """\
%s$ = bitcast {W} %c$ to {F}
%t$ = call {F} @llvm.x86.avx512bf16.dpbf16ps.{bits}({F} %s$, {BF} %x$, {BF} %y$)
%r$ = bitcast {F} %t$ to {W}
"""
)
# A bf16 is the high half of an f32, so a shift widens one of a pair, and a mask the other.
_BF16_WIDENED = """\
%xl$ = shl {W} %a$, splat (i32 16)
%yl$ = shl {W} %b$, splat (i32 16)
%xh$ = and {W} %a$, splat (i32 -65536)
%yh$ = and {W} %b$, splat (i32 -65536)
%xe$ = bitcast {W} %xl$ to {F}
%ye$ = bitcast {W} %yl$ to {F}
%xo$ = bitcast {W} %xh$ to {F}
%yo$ = bitcast {W} %yh$ to {F}
%s$ = bitcast {W} %c$ to {F}
%t$ = call {F} @llvm.fmuladd.v{lanes}f32({F} %xe$, {F} %ye$, {F} %s$)
%u$ = call {F} @llvm.fmuladd.v{lanes}f32({F} %xo$, {F} %yo$, {F} %t$)
%r$ = bitcast {F} %u$ to {W}
"""

# Each byte of %b$ holds two numbers from 0 to 15. %a$ meets the low ones, and %d$ the high ones.
_NIBBLES = """\
%low$ = and {W} %b$, splat (i32 252645135)
%down$ = lshr {W} %b$, splat (i32 4)
%high$ = and {W} %down$, splat (i32 252645135)
%l$ = bitcast {W} %low$ to {B}
%h$ = bitcast {W} %high$ to {B}
%x$ = bitcast {W} %a$ to {B}
%y$ = bitcast {W} %d$ to {B}
"""
_TWO_DOTS = """\
%s$ = call {W} @DOT({W} %c$, {B} %l$, {B} %x$)
%r$ = call {W} @DOT({W} %s$, {B} %h$, {B} %y$)
"""
# Four products of a nibble and a byte fit in 16 bits, so nothing saturates.
_NIBBLE_PAIRS = """\
%p$ = call {H} @{pmaddubsw}({B} %l$, {B} %x$)
%q$ = call {H} @{pmaddubsw}({B} %h$, {B} %y$)
%s$ = add {H} %p$, %q$
%t$ = call {W} @{pmaddwd}({H} %s$, {H} splat (i16 1))
%r$ = add {W} %c$, %t$
"""
_ARM_NIBBLES = """\
%lw$ = zext {B} %l$ to <16 x i16>
%hw$ = zext {B} %h$ to <16 x i16>
%xw$ = sext {B} %x$ to <16 x i16>
%yw$ = sext {B} %y$ to <16 x i16>
%pl$ = mul <16 x i16> %lw$, %xw$
%ph$ = mul <16 x i16> %hw$, %yw$
%p$ = add <16 x i16> %pl$, %ph$
%e$ = call {H} @llvm.vector.extract.v8i16.v16i16(<16 x i16> %p$, i64 0)
%f$ = call {H} @llvm.vector.extract.v8i16.v16i16(<16 x i16> %p$, i64 8)
%s$ = call {H} @llvm.aarch64.neon.addp.v8i16({H} %e$, {H} %f$)
%t$ = call {W} @llvm.aarch64.neon.saddlp.v4i32.v8i16({H} %s$)
%r$ = add {W} %c$, %t$
"""

_PMADDUBSW = {
    16: "llvm.x86.avx512.pmaddubs.w.512",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
}
#: By lanes: the feature that `pmaddwd` needs, and its name.
_PMADDWD = {
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    4: ("sse4.2", "llvm.x86.sse2.pmadd.wd"),
}


def _ways(first: DType) -> Iterator[tuple[str, int, str]]:
    """The features, lanes and code of each kind of register, the best first."""
    if first is bf16:
        yield from (("avx512bf16 avx512vl", n, _BF16_DOT) for n in (16, 8, 4))
        yield from (("avx512f", 16, _BF16_WIDENED), ("avx", 8, _BF16_WIDENED))
        yield "", 4, _BF16_WIDENED
        return
    if first is u8:
        yield from (("avx512vnni avx512vl", n, _VNNI) for n in (16, 8, 4))
        yield from (("avxvnni", n, _VNNI) for n in (8, 4))
    for lanes, (feature, _) in _PMADDWD.items():
        yield feature, lanes, _PAIRS if first is i16 else _WIDENED
    if first is i16:
        yield "", 4, _SHIFTED_PAIRS
        return
    if first is u8:
        yield "i8mm", 4, _ARM_DOT
    yield "dotprod", 4, _ARM_OFFSET if first is u8 else _ARM_DOT
    yield "neon", 4, _ARM_WIDENED


def _nibble_ways() -> Iterator[tuple[str, int, str]]:
    vnni = _TWO_DOTS.replace("DOT", "llvm.x86.avx512.vpdpbusd.{bits}")
    yield from (("avx512vnni avx512vl", n, vnni) for n in (16, 8, 4))
    yield from (("avxvnni", n, vnni) for n in (8, 4))
    yield from ((feature, lanes, _NIBBLE_PAIRS) for lanes, (feature, _) in _PMADDWD.items())
    yield "dotprod", 4, _TWO_DOTS.replace("DOT", "llvm.aarch64.neon.sdot.v4i32.v16i8")
    yield "neon", 4, _ARM_NIBBLES


def _body(lanes: int, first: DType, width: int, register_code: str, shared: str = "a") -> str:
    """The code for all lanes, from that for a register of `width`, given the `shared` words."""
    count, whole, words = i32.bytes // first.bytes, f"<{lanes} x i32>", f"<{width} x i32>"
    totals = f"<{lanes} x {'float' if first is bf16 else 'i32'}>"
    register_code = register_code.format(
        W=words,
        H=f"<{2 * width} x i16>",
        B=f"<{4 * width} x i8>",
        F=f"<{width} x float>",
        BF=f"<{2 * width} x bfloat>",
        lanes=width,
        bits=32 * width,
        pmaddwd=_PMADDWD[width][1],
        pmaddubsw=_PMADDUBSW[width],
        shift="lshr" if first is u8 else "ashr",
        extend="zext" if first is u8 else "sext",
        dot="usdot" if first is u8 else "sdot",
    )
    lines = [
        *(f"%{x} = bitcast <{count} x i{first.bits}> %{x.upper()} to <1 x i32>" for x in shared),
        f"%b = bitcast <{lanes * count} x i{first.bits}> %B to {whole}",
        f"%c = bitcast {totals} %C to {whole}",
    ]
    result, types = "poison", f"v{width}i32.v{lanes}i32"
    insert = f"llvm.vector.insert.v{lanes}i32.v{width}i32"
    for n in range(0, lanes, width):
        lines += (
            f"%{x}{n} = shufflevector <1 x i32> %{x}, <1 x i32> poison, {words} zeroinitializer"
            for x in shared
        )
        lines += [
            f"%b{n} = call {words} @llvm.vector.extract.{types}({whole} %b, i64 {n})",
            f"%c{n} = call {words} @llvm.vector.extract.{types}({whole} %c, i64 {n})",
            register_code.replace("$", str(n)).rstrip(),
            f"%all{n} = call {whole} @{insert}({whole} {result}, {words} %r{n}, i64 {n})",
        ]
        result = f"%all{n}"
    return "\n".join(
        [*lines, f"%sums = bitcast {whole} {result} to {totals}", f"ret {totals} %sums"]
    )


def _description(lanes: int, first: DType) -> Kernel:
    """`C[i] += A[k] * B[i, k]` in 32 bits, over `lanes` values of i and the k that fill a lane."""
    count, second = i32.bytes // first.bytes, i8 if first is u8 else first
    total = f32 if first is bf16 else i32
    variables = Var("i", lanes), Var("k", count)
    i, k = map(Index.of, variables)
    a, b = Buffer("A", (count,), first), Buffer("B", (lanes, count), second)
    c = Buffer("C", (lanes,), total)
    product = call("mul", cast(Load(a, (k,)), total), cast(Load(b, (i, k)), total))
    block = Block("C", variables, (i, k), c, (i,), call("add", Load(c, (i,)), product))
    return Kernel("dot", (a, b, c), nest(variables, [block]))


def nibble_products(low: Expr, high: Expr, byte: Expr) -> Expr:
    """`low` times the low half of a byte, plus `high` times its high half."""
    halves = call("bitand", byte, const(15, u8)), call("shr", byte, const(4, u8))
    pairs = zip((low, high), halves, strict=True)
    return call("add", *(call("mul", cast(x, i32), cast(half, i32)) for x, half in pairs))


def _nibble_description(lanes: int) -> Kernel:
    variables = Var("i", lanes), Var("k", 4)
    i, k = map(Index.of, variables)
    a, d, b = Buffer("A", (4,), i8), Buffer("D", (4,), i8), Buffer("B", (lanes, 4), u8)
    c = Buffer("C", (lanes,), i32)
    products = nibble_products(Load(a, (k,)), Load(d, (k,)), Load(b, (i, k)))
    block = Block("C", variables, (i, k), c, (i,), call("add", Load(c, (i,)), products))
    return Kernel("dot", (a, d, b, c), nest(variables, [block]))


#: Each builds for any processor. The last four names are TVM's.
DOT_PRODUCTS = {
    **{f"dot_{n}x4_{first}i8i32": (n, first) for first in (u8, i8) for n in (16, 8, 4)},
    **{f"dot_{n}x2_i16i16i32": (n, i16) for n in (16, 8, 4)},
    **{f"dot_{n}x2_bf16bf16f32": (n, bf16) for n in (16, 8, 4)},
    "dot_16x4_vnni": (16, u8),
    "dot_16x4_avx512": (16, u8),
    "dot_4x4_i8i8s32_neon": (4, i8),
    "dot_4x4_i8i8s32_sdot": (4, i8),
}
for _name, (_lanes, _first) in DOT_PRODUCTS.items():
    _codes = tuple(
        Code("llvm", _body(_lanes, _first, width, text), tuple(features.split()))
        for features, width, text in _ways(_first)
        if width <= _lanes
    )
    register(Intrinsic(_name, _description(_lanes, _first), codes=_codes, is_built_in=True))

#: By lanes: eight signed bytes times the eight nibbles of each lane.
NIBBLE_PRODUCTS = {n: f"dot_{n}x8_i8u4i32" for n in (16, 8, 4)}
for _lanes, _name in NIBBLE_PRODUCTS.items():
    _codes = tuple(
        Code("llvm", _body(_lanes, i8, width, _NIBBLES + text, "ad"), tuple(features.split()))
        for features, width, text in _nibble_ways()
        if width <= _lanes
    )
    register(Intrinsic(_name, _nibble_description(_lanes), codes=_codes, is_built_in=True))
