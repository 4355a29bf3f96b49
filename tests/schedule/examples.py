"""The example of each primitive in docs/primitives.md: a kernel, steps that prepare, the step."""

COPY = """
def scale(A: f32[10], B: f32[10]):
    for i in range(10):
        B[i] = A[i] * 2.0
"""
GRID = """
def scale(A: f32[8, 6], B: f32[8, 6]):
    for i, j in grid(8, 6):
        B[i, j] = A[i, j] * 2.0
"""
ROWS = """
def row_sum(A: f32[4, 6], S: f32[4]):
    for i in range(4):
        S[i] = 0.0
        for k in range(6):
            S[i] += A[i, k]
"""
CHAIN = """
def chain(A: f32[8, 6], C: f32[8, 6]):
    B: f32[8, 6]
    for i, j in grid(8, 6):
        B[i, j] = A[i, j] * 2.0
    for i, j in grid(8, 6):
        C[i, j] = B[i, j] + 1.0
"""
WEIGHTED = """
def weighted(S: f32[8], V: f32[8], Y: f32[1]):
    top = -inf
    for j in range(8):
        top = max(top, S[j])
    total = 0.0
    mixed = 0.0
    for j in range(8):
        total += exp(S[j] - top)
        mixed += exp(S[j] - top) * V[j]
    Y[0] = mixed / total
"""
PAIR = """
def pair(A: f32[8], B: f32[8], C: f32[8]):
    for i in range(8):
        B[i] = A[i] * 2.0
        C[i] = B[i] + 1.0
"""
BLUR = """
def blur(A: f32[10], C: f32[8]):
    B: f32[10]
    for i in range(10):
        B[i] = A[i] * 2.0
    for i in range(8):
        C[i] = B[i] + B[i + 1] + B[i + 2]
"""
FILTER = """
def filter(A: f32[10], W: f32[3], C: f32[8]):
    for x in range(8):
        C[x] = 0.0
        for r in range(3):
            C[x] += A[x + r] * W[r]
"""
SCAN = """
def scan(S: f32[8]):
    for i in range(1, 8):
        S[i] = S[i - 1] * 0.5 + S[i]
"""
STENCIL = """
def stencil(A: f32[7, 7]):
    for i, j in grid(6, 6):
        A[i + 1, j] = A[i, j + 1] * 0.5
"""
BORDER = """
def pad(A: f32[8], P: f32[10]):
    for i in range(10):
        P[i] = A[i - 1] if 1 <= i < 9 else 0.0
"""
BIASED = """
def biased(A: f32[4, 6], bias: f32[4], Y: f32[4]):
    S: f32[4]
    for i in range(4):
        S[i] = 0.0
        for k in range(6):
            S[i] += A[i, k]
    for i in range(4):
        Y[i] = S[i] + bias[i]
"""
RESIZE = """
def resize(A: f32[4], B: f32[12]):
    for i in range(12):
        B[i] = A[i // 3]
"""
BYTES = """
def product(A: u8[4], B: i8[16, 4], C: i32[16]):
    for i, k in grid(16, 4):
        C[i] += i32(A[k]) * i32(B[i, k])
"""
HISTOGRAM = """
def histogram(X: u8[12], H: i32[256]):
    for i in range(12):
        H[X[i]] += 1
"""
SCRATCH = """
def mirror(A: f32[4, 6], s: f32[6]):
    for i in range(4):
        for j in range(6):
            s[j] = A[i, 5 - j]
        for j in range(6):
            A[i, j] = s[j]
"""
MATMUL = """
def matmul(A: f32[4, 8], B: f32[8, 4], C: f32[4, 4]):
    for i, j in grid(4, 4):
        C[i, j] = 0.0
        for k in range(8):
            C[i, j] += A[i, k] * B[k, j]
"""
SWEEPS = """
def sweeps(A: f32[8], B: f32[8]):
    for i in range(1, 7):
        B[i] = A[i - 1] + A[i + 1]
    for i in range(1, 7):
        A[i] = B[i - 1] + B[i + 1]
"""
SOLVE = """
def solve(L: f32[6, 6], x: f32[6]):
    for i in range(6):
        for j in range(i):
            x[i] -= L[i, j] * x[j]
        x[i] = x[i] * 0.5
"""
PATHS = """
def paths(D: f32[6, 6]):
    for k, i, j in grid(6, 6, 6):
        D[i, j] = min(D[i, j], D[i, k] + D[k, j])
"""
TABLE = """
def table(A: f32[7, 7]):
    for i, j in grid(6, 6):
        A[i + 1, j + 1] = A[i, j + 1] + A[i + 1, j]
"""

SHARED_TILE = (
    'sch.bind("i", "blockIdx.x")',
    'sch.bind("j", "threadIdx.x")',
    'sch.compute_at(sch.cache_read("C", "A", "shared"), sch.split("k", [2, 4])[0])',
)

#: By family, in the order of the page. The first call on `sch` in the last line is the primitive.
EXAMPLES = {
    "Look-up": [
        (CHAIN, 'sch.get_block("C")'),
        (CHAIN, 'sch.get_loops("C")'),
        (PAIR, 'sch.get_child_blocks("i")'),
        (CHAIN, 'sch.get_producers("C")'),
        (CHAIN, 'sch.get_consumers("B")'),
        (CHAIN, "sch.get_output_blocks()"),
    ],
    "Sampling": [
        (COPY, "sch.sample_categorical([4, 8, 16], decision=1)"),
        (GRID, 'sch.sample_perfect_tile("i", n=2, decision=[2, 4])'),
        (GRID, 'sch.sample_partitioned_tile("i", 3, 1, 4, decision=[2, 2, 2])'),
        (CHAIN, 'sch.sample_compute_location("B", decision=0)'),
        (COPY, "sch.enter_postproc()"),
    ],
    "Loops": [
        (COPY, 'sch.split("i", factors=[None, 4])'),
        (GRID, 'sch.fuse("i", "j")'),
        (GRID, 'sch.reorder("j", "i")'),
        (GRID, 'sch.tile(["i", "j"], [4, 3])'),
        (STENCIL, 'sch.skew("i", "j", factor=1)'),
        (PAIR, 'sch.fission("i")'),
        (CHAIN, 'sch.merge("B.i", "C.i")'),
        (COPY, 'sch.loop_partition("i", factors=[4, None])'),
        (COPY, 'sch.split("i", [None, 4])', 'sch.peel("i_0", -1)'),
        (COPY, 'sch.add_unit_loop("i")'),
        (GRID, 'sch.reorder_block_iter_var("B", [1, 0])'),
    ],
    "Dependent nests": [
        (SWEEPS, 'sch.merge_shifted("B.i", "A.i", lag=1)'),
        (SOLVE, 'sch.sink("x_1", "j")'),
        (PAIR, 'sch.hoist("C", "i", after=True)'),
        (PATHS, 'sch.split_at("i")'),
        (TABLE, 'sch.wavefront("i", "j")'),
        (SOLVE, 'sch.affine_schedule("i", [lambda i, j: (j, 1, i), lambda i: (i, 0)])'),
    ],
    "Loop kinds": [
        (GRID, 'sch.parallel("i")'),
        (GRID, 'sch.vectorize("j")'),
        (GRID, 'sch.unroll("j")'),
        (GRID, 'sch.vectorize("j")', 'sch.serial("j")'),
        (COPY, 'sch.bind("i", "threadIdx.x")'),
    ],
    "Caches": [
        (COPY, 'sch.cache_read("B", "A", "local")'),
        (ROWS, 'sch.cache_write("S", 0, "local")'),
        (SCAN, 'sch.cache_inplace("S", 0, "local")'),
        (GRID, 'sch.read_at("i", "B", "A", "local")'),
        (ROWS, 'sch.write_at("i", "S", 0, "local")'),
        (FILTER, 'sch.reindex("C", "A")'),
        (GRID, 'sch.reindex_cache_read("B", "A", "local", lambda i, j: (j, i))'),
        (GRID, 'sch.reindex_cache_write("B", 0, "local", lambda i, j: (j, i))'),
        (MATMUL, 'sch.pack("C", 1, "i")'),
        (RESIZE, 'sch.cache_index("B", "global")'),
        (GRID, 'sch.prefetch("i", "A", distance=2)'),
        (MATMUL, *SHARED_TILE, 'sch.double_buffer("A_shared")'),
    ],
    "Placement": [
        (CHAIN, 'sch.compute_at("B", "C.i")'),
        (BIASED, 'sch.reverse_compute_at("Y", "S.i")'),
        (CHAIN, 'sch.compute_inline("B")'),
        (CHAIN, 'sch.reverse_compute_inline("C")'),
        (BIASED, 'sch.fuse_reduction_epilogue("S", "Y")'),
        (BLUR, 'sch.compute_at("B", "C.i")', 'sch.rolling_buffer("B", 0)'),
    ],
    "Reductions": [
        (ROWS, 'sch.decompose_reduction("S", "i")'),
        (ROWS, 'sch.decompose_reduction("S", "i")', 'sch.compose_reduction("S_update")'),
        (ROWS, 'sch.split("k", [2, 3])', 'sch.rfactor("k_1", factor_axis=1)'),
        (HISTOGRAM, 'sch.private_bins("i", copies=2)'),
        (WEIGHTED, 'sch.online_softmax("Y", keys=4)'),
    ],
    "Storage": [
        (SCRATCH, 'sch.privatize("i", "s")'),
        (BLUR, 'sch.set_scope("B", 0, "local")'),
        (BYTES, 'sch.cache_read("C", "A")', 'sch.set_dtype("A_global", 0, "i16")'),
        (CHAIN, 'sch.storage_align("B", 0, axis=0, factor=16, offset=0)'),
        (BLUR, 'sch.transform_layout("B", "B", lambda i: (i // 4, i % 4), pad_value=0)'),
        (GRID, 'sch.transform_block_layout("B", lambda i, j: (i * 6 + j,))'),
        (ROWS, 'sch.pad_einsum("S", [1, 8])'),
        (BORDER, 'sch.decompose_padding("P", "i")'),
        (BORDER, 'sch.can_decompose_padding("P", "i")'),
    ],
    "Intrinsics and annotations": [
        (GRID, 'sch.blockize("j")'),
        (BYTES, 'sch.tensorize("i", "dot_16x4_u8i8i32")'),
        (GRID, 'sch.annotate("i", "pragma_auto_unroll_max_step", 16)'),
        (COPY, 'sch.annotate("i", "note", 1)', 'sch.unannotate("i", "note")'),
    ],
    "Refused on principle": [
        (CHAIN, 'sch.unsafe_set_dtype("B", 0, "float16")'),
        (CHAIN, 'sch.unsafe_hide_buffer_access("C", "read", [0])'),
        (CHAIN, 'sch.annotate_buffer_access("C", 0, "read", lambda i, j: (i, j))'),
    ],
}
