"""TVMScript computes what its loops do, whatever its blocks declare."""

import textwrap

import numpy as np
import pytest

import workbench as wb
from tests.support import assert_close
from workbench.ir.printer import structural_key

MATMUL = """
import tvm
from tvm.script import tir as T

@tvm.script.ir_module
class Module:
    @T.prim_func
    def main(a: T.handle, b: T.handle, c: T.handle) -> None:
        T.func_attr({"global_symbol": "main", "tir.noalias": True})
        A = T.match_buffer(a, [10, 6])
        B = T.match_buffer(b, (6, 8), dtype="float32")
        C = T.match_buffer(c, (10, 8), "float32", offset_factor=1)
        Y = T.alloc_buffer([10, 8], dtype="float32")
        for i, j, k in T.grid(10, 8, 6):
            with T.block("Y"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                T.reads(A[vi, vk], B[vk, vj])
                T.writes(Y[vi, vj])
                with T.init():
                    Y[vi, vj] = T.float32(0)
                Y[vi, vj] = Y[vi, vj] + A[vi, vk] * B[vk, vj]
        for i_0 in T.parallel(3, annotations={"pragma_unroll_explicit": T.int64(1)}):
            for i_1 in T.unroll(4):
                for j in T.vectorized(T.int64(8)):
                    with T.block("C"):
                        vi = T.axis.spatial(10, i_0 * 4 + i_1)
                        j = T.axis.S(T.int64(8), j)
                        T.where(i_0 * 4 + i_1 < 10)
                        T.block_attr({"note": [1, "a"]})
                        C[vi, j] = T.max(Y[vi, j], 0.0)

sch = tvm.tir.Schedule(Module)
"""
BUFFERS = 'A: T.Buffer((8,), "float32"), S: T.Buffer[(8,), "float32"], N: T.Buffer(8, "int32")'


def prim_func(body):
    return f"@T.prim_func\ndef f({BUFFERS}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"


def arrays():
    numbers = np.array([-7, 7, -6, 5, 0, -1, 3, 100], np.int32)
    return [np.array([3, -1, 4, 1, -5, 9, 2, 6], np.float32), np.ones(8, np.float32), numbers]


def results(program):
    actual = arrays()
    wb.build(program, "reference")(*actual)
    return actual


@pytest.mark.parametrize("spelling", ["T.block", "T.sblock"])
def test_old_and_new_spellings(spelling):
    text = MATMUL.replace("T.block", spelling)
    if spelling == "T.sblock":
        text = text.replace("T.alloc", "T.sblock_alloc").replace("func\n", "func(s_tir=True)\n")
    module = wb.parse(text)
    product, relu = module["main"].blocks
    assert [v.name for v in product.reduced] == ["vk"]
    assert relu.annotations == (("note", (1, "a")),)
    assert relu.guards
    assert wb.parse(module.script()) == module
    A, B = (np.random.default_rng(0).normal(size=s).astype("f") for s in [(10, 6), (6, 8)])
    C = np.zeros((10, 8), "f")
    wb.build(module)(A, B, C)
    assert_close([C], [np.maximum(A @ B, 0)])


SUMS = [
    ("N[i] / 2", lambda a, n, i: int(n / 2)),
    (
        "T.truncdiv(N[i], -3) * 10 + T.truncmod(N[i], -3)",
        lambda a, n, i: -int(n / 3) * 10 + np.fmod(n, 3),
    ),
    ("T.Div(i - 5, 2) + T.ceildiv(i, 3)", lambda a, n, i: int((i - 5) / 2) - (-i // 3)),
    ("N[i] // 2 + N[i] % 3 + T.floormod(N[i], 4)", lambda a, n, i: n // 2 + n % 3 + n % 4),
    ("T.fmod(A[i], 2.5)", lambda a, n, i: np.fmod(a, 2.5)),
    ('T.Cast("float32", N[i]) / 2 + T.cast(i, "float32")', lambda a, n, i: n / 2 + i),
    ('N[i].astype("int8") * 100', lambda a, n, i: (n * 100 + 128) % 256 - 128),
    ('N[i].astype("int8") * T.int32(100)', lambda a, n, i: n * 100),
    (
        'T.if_then_else(T.And(0 < i, i < 7), A[i], 2, dtype="float32")',
        lambda a, n, i: a if 0 < i < 7 else 2,
    ),
    (
        "T.Select(T.Not(T.GE(A[i], 2)), T.exp(A[i]), T.rsqrt(A[i]))",
        lambda a, n, i: np.exp(a) if a < 2 else a**-0.5,
    ),
    (
        'T.max(T.min_value("float32"), T.max(T.float32("-inf"), T.fabs(A[i])))',
        lambda a, n, i: abs(a),
    ),
    (
        "T.shift_left(T.bitwise_and(N[i], 3), 2) + T.pow(A[i], T.float32(2))",
        lambda a, n, i: (n & 3) * 4 + a * a,
    ),
]


@pytest.mark.parametrize(("expression", "oracle"), SUMS)
def test_arithmetic_is_tvms(expression, oracle):
    module = wb.parse(prim_func(f"for i in T.serial(0, 8):\n    S[i] = {expression}"))
    A, _, N = arrays()
    expected = [oracle(float(A[i]), int(N[i]), i) for i in range(8)]
    np.testing.assert_allclose(results(module)[1], expected, rtol=1e-6)
    assert wb.parse(module.script()) == module


def in_block(loops, *lines):
    return f'for {loops}:\n    with T.block("S"):\n' + "".join(f"        {x}\n" for x in lines)


A = arrays()[0]
CLAIMS = {
    "a scan declared spatial": (
        in_block("i in range(1, 8)", "v = T.axis.spatial((1, 8), i)", "S[v] = S[v - 1] + A[v]"),
        np.cumsum([1, *A[1:]]),
    ),
    "a sum declared spatial": (
        in_block(
            "i, k in T.grid(8, 8)",
            'v, r = T.axis.remap("SS", [i, k])',
            "with T.init():\n            S[v] = 0.0",
            "S[v] += A[r]",
        ),
        np.full(8, A[7]),
    ),
    "a map declared a reduction": (
        in_block(
            "i in range(8)",
            "v = T.axis.reduce(8, i)",
            "with T.init():\n            S[v] = 0.0",
            "S[v] += A[v]",
        ),
        A + (np.arange(8) > 0),
    ),
    "a reduction that starts last": (
        in_block(
            "i, k in T.grid(8, 8)",
            "v = T.axis.S(8, i)",
            "r = T.axis.R(8, 7 - k)",
            "with T.init():\n            S[v] = 0.0",
            "S[v] += A[r]",
        ),
        np.full(8, A[0]),
    ),
    "too short an extent": (
        in_block("i in range(8)", "v = T.axis.S(4, i)", "S[v] = A[v % 4] + T.min(v, 5)"),
        np.tile(A[:4], 2) + np.minimum(np.arange(8), 5),
    ),
    "too long an extent": (
        in_block("i in range(4)", "v = T.axis.S(99, i * 2)", "S[v] = A[v]"),
        np.where(np.arange(8) % 2, 1, A),
    ),
    "a predicate that leaves points out": (
        in_block("i in range(8)", "T.where(i < 5)", "v = T.axis.S(8, i)", "S[v] = A[v]"),
        np.where(np.arange(8) < 5, A, 1),
    ),
    "a loop that no iterator follows": (
        in_block("t, i in T.grid(3, 8)", "v = T.axis.S(8, i)", "S[v] = S[v] * 2 + A[v]"),
        8 + 7 * A,
    ),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_declarations_are_not_believed(name):
    body, expected = CLAIMS[name]
    module = wb.parse(prim_func(body))
    assert wb.parse(module.script()) == module
    steps = [
        lambda sch, loops: None,
        lambda sch, loops: sch.reorder(*reversed(sch.split(loops[-1], [None, 3]))),
        lambda sch, loops: sch.cache_write("S", 0, "global"),
        lambda sch, loops: sch.parallel(loops[-1]),
        lambda sch, loops: sch.decompose_reduction("S", loops[0]),
    ]
    for step in steps:
        sch = wb.Schedule(module)
        try:
            step(sch, sch.get_loops("S"))
        except wb.ScheduleError:
            continue
        np.testing.assert_array_equal(results(sch)[1], expected)
    actual = arrays()
    wb.build(module)(*actual)
    np.testing.assert_array_equal(actual[1], expected)


ARGMAX = in_block(
    "k in range(8)",
    "r = T.axis.reduce(8, k)",
    'with T.init():\n            N[0] = -1\n            S[0] = T.min_value("float32")',
    "place: T.int32 = T.Select(S[0] >= A[r], N[0], r)",
    "value: T.float32 = T.Select(S[0] >= A[r], S[0], A[r])",
    "S[0] = value",
    "N[0] = place",
)
BLOCKIZED = """
    with T.block("root"):
        T.block_attr({"meta_schedule.parallel": 32})
        for i, k in T.grid(2, 2):
            with T.block("outer"):
                vi, vk = T.axis.remap("SR", [i, k])
                s = T.int32()
                part = T.match_buffer(S[vi * 4 : vi * 4 + 4], (4,), strides=[s])
                twice = T.alloc_buffer((4,), scope="local")
                with T.init():
                    for i in range(4):
                        with T.block("zero"):
                            v = T.axis.spatial(4, i)
                            part[v] = 0
                for i in range(4):
                    twice[i] = A[vk * 4 + i] * 2
                    with T.block("inner"):
                        v = T.axis.spatial(4, i)
                        part[v] += twice[v]
    """
NESTED = [ARGMAX, BLOCKIZED]


def test_a_block_of_several_statements():
    module = wb.parse(prim_func(ARGMAX))
    _, S, N = results(module)
    assert (S[0], N[0]) == (9, 5)
    assert wb.parse(module.script()) == module


def test_nested_blocks_and_windows():
    module = wb.parse(prim_func(BLOCKIZED))
    np.testing.assert_array_equal(results(module)[1], np.tile(2 * (A[:4] + A[4:]), 2))
    assert module["f"].annotations == (("meta_schedule.parallel", 32),)
    assert wb.parse(module.script()) == module


@pytest.mark.parametrize(
    ("body", "line", "named"),
    [
        ('T.evaluate(T.call_extern("int32", "f"))', 3, "T.call_extern"),
        ("S[0] = T.popcount(N[0])", 3, "T.popcount"),
        ("S[0:4] = T.Broadcast(0.0, 4)", 3, "slices"),
        ("n = T.int32()\nX = T.alloc_buffer((n,))", 4, "tells the size n"),
        ('X = T.alloc_buffer((4,), "float8_e4m3fn")', 3, "float8_e4m3fn"),
        ("X = T.decl_buffer((4,), data=A.data)", 3, "data"),
        ('with T.launch_thread("threadIdx.x", 8):\n    pass', 3, "T.launch_thread"),
        ("x = 0\nfor i in range(8):\n    x = x + 1", 5, "set once"),
        ("for i in T.parallel(1, 8):\n    S[i] = S[i - 1]", 3, "parallel"),
        (in_block("i in range(9)", "v = T.axis.S(8, i)", "S[v] = 0"), 6, "outside S"),
    ],
)
def test_what_is_unsupported_is_named_with_its_line(body, line, named):
    with pytest.raises(wb.ParseError) as caught:
        wb.parse(prim_func(body))
    assert (caught.value.line, named in caught.value.reason) == (line, True), caught.value


@pytest.mark.parametrize(
    ("declared", "position", "cached"),
    [
        ("T.reads(S[v], A[r], N[r])", 1, "A"),
        ("T.reads([N[0:8], S[v], A[r]])", 0, "N"),
        ("T.reads([N[0:8], S[v], A[r]])", 2, "A"),
        ("pass", 0, "A"),
    ],
)
def test_buffer_positions_are_tvms(declared, position, cached):
    def read(line):
        lines = [
            'v, r = T.axis.remap("SR", [i, k])',
            line,
            "with T.init():\n            S[v] = 0.0",
        ]
        update = "S[v] = S[v] + T.Select(A[r] > N[r], 1.0, 2.0)"
        return wb.parse(prim_func(in_block("i, k in T.grid(8, 8)", *lines, update)))

    sch = wb.Schedule(wb.parse(read(declared).script()))
    assert sch.get(sch.cache_read("S", position, "global")).reads[0].name == cached
    assert sch.get(sch.cache_read("S", position, "local")).reads[0].name == f"{cached}_global"
    np.testing.assert_array_equal(results(sch)[1], np.full(8, 13))
    assert structural_key(read(declared)["f"]) == structural_key(read("T.reads(N[r], A[r])")["f"])


def test_a_block_that_holds_others_is_found():
    copy = "twice[i] = A[vk * 4 + i] * 2"
    module = wb.parse(prim_func(BLOCKIZED.replace(copy, f'with T.block("twice"): {copy}')))
    sch = wb.Schedule(module)
    sch.split(sch.get_loops("inner")[0], [1, 2])
    outer = sch.get_block("outer")
    assert [sch.get(x).extent for x in sch.get_loops(outer)] == [1, 2, 2]
    assert [x.name for x in sch.get_child_blocks(outer)] == ["zero", "twice", "inner"]
    sch.parallel(sch.fuse(*sch.get_loops("outer")[:2]))
    sch.split(sch.get_loops("inner")[-1], [None, 2])
    sch.annotate(outer, "note", 1)
    np.testing.assert_array_equal(results(sch)[1], np.tile(2 * (A[:4] + A[4:]), 2))
    again = wb.Schedule(module)
    wb.Trace.from_python(sch.trace.as_python()).apply_to_schedule(again)
    assert again.mod == sch.mod == wb.parse(sch.script())


def test_a_reduce_iterator_need_not_be_affine():
    lines = ["r = T.axis.reduce(8, (2 - i) * (2 - i))", "with T.init():\n            S[0] = 0.0"]
    module = wb.parse(prim_func(in_block("i in range(5)", *lines, "S[0] += A[r]")))
    assert results(module)[1][0] == A[0] + A[1] + A[4]


@pytest.mark.parametrize("scope", ["", "global.tile"])
def test_scopes_that_mean_global(scope):
    text = prim_func(f'X = T.alloc_buffer((1,), scope="{scope}")\nX[0] = A[1]\nS[0] = X[0]')
    assert wb.parse(text)["f"].temporaries[0].scope == "global"


def test_nan_is_not_unequal():
    module = wb.parse(prim_func("for i in range(8):\n    S[i] = T.sqrt(A[i]) != 2.0"))
    assert results(module)[1].tolist() == [1, 0, 0, 1, 0, 1, 1, 1]


def test_relax_is_passed_over_with_a_note():
    relax = '@R.function\ndef main(x: R.Tensor((8,), "float32")):\n    return x\n'
    text = "@I.ir_module\nclass M:\n" + textwrap.indent(relax + prim_func("S[0] = 0.0"), "    ")
    with pytest.warns(UserWarning, match="main is Relax"):
        assert list(wb.parse(text)) == ["f"]
    with pytest.warns(UserWarning), pytest.raises(wb.ParseError, match="only T.prim_func"):
        wb.parse(relax)
