"""The emulator finds what is broken on purpose, and counts as a GPU's memory system would."""

import json
import re

import pytest

import workbench as wb
from tests.gpu.examples import matmul, reversal, scale, spread, tiled
from tests.support import kernel
from workbench.backends.emulator.threads import HazardError
from workbench.ir.expr import Load
from workbench.ir.index import ZERO, Index
from workbench.lower.gpu import nodes
from workbench.lower.nodes import Store
from workbench.runtime.arguments import example_arrays


def hazard(sch, kind, change, which=0, target="emulator"):
    """The error of a build in which one instruction of a kind is replaced."""
    run = wb.build(sch, target)
    (launch,) = run.program.steps
    chosen = [leaf for leaf in nodes.leaves(launch.body) if isinstance(leaf, kind)][which]
    thread = Index.of(launch.geometry.thread_variables[0])
    body = nodes.map_leaves(launch.body, lambda x: change(x, thread) if x is chosen else [x])
    run.program = run.program._replace(steps=(launch._replace(body=body),))
    with pytest.raises(HazardError) as error:
        run(*example_arrays(run.kernel))
    return error.value


def removed(*_):
    return []


def test_a_read_with_no_barrier_after_the_fill():
    assert str(hazard(reversal("shared"), nodes.Barrier, removed)) == (
        "Data race on T_shared[0, 39]: thread 39 of block 0 writes it and thread 0 of block 0 "
        "reads it, with no barrier between."
    )


@pytest.mark.parametrize(
    "which, order", [(0, "writes it and.*reads it"), (1, "reads it and.*writes it")]
)
def test_each_barrier_of_a_tiled_product_is_needed(which, order):
    error = hazard(tiled(matmul(16, 16, 16)), nodes.Barrier, removed, which)
    assert error.kind == "race"
    assert re.search(rf"A_shared\[\d, \d\]: thread \(\d, \d\).*{order}", str(error))


@pytest.mark.parametrize(
    "kind, words", [(nodes.Barrier, "no barrier"), (nodes.Await, "not been awaited")]
)
def test_double_buffering_needs_its_barrier_and_its_wait(kind, words):
    assert words in str(hazard(tiled(matmul(16, 16, 16), stages=2), kind, removed))


def test_waiting_for_too_few_copies():
    sch = tiled(matmul(16, 16, 16), stages=3)
    assert hazard(sch, nodes.Await, lambda x, _: [nodes.Await(x.pending + 1)]).kind == "race"


def test_two_threads_write_one_element():
    error = hazard(spread(scale(32)), Store, lambda x, _: [x._replace(index=x.index // 2)])
    assert (
        "Data race on B[0]" in str(error) and "thread 0" in str(error) and "thread 1" in str(error)
    )


def test_a_barrier_does_not_order_blocks():
    def reads_other_block(store, _):
        other = Load(store.buffer, ((store.index + 32) % 64,))
        return [store, nodes.Barrier(), store._replace(value=other)]

    assert "nothing orders two blocks" in str(hazard(spread(scale(64)), Store, reads_other_block))


def test_a_barrier_under_a_guard():
    error = hazard(reversal("shared"), nodes.Barrier, lambda x, t: [nodes.When((29 - t,), (x,))])
    assert error.kind == "divergent barrier"
    assert "thread 0 of block 0 waits" in str(error) and "thread 30 of block 0" in str(error)


def test_an_element_that_nobody_wrote():
    error = hazard(reversal("shared"), Store, lambda x, t: [x._replace(guards=(t - 1,))])
    assert error.kind == "uninitialised"
    assert "thread 39 of block 0 reads T_shared[0, 0]" in str(error)


def test_a_total_with_no_init():
    assert "reads C_local" in str(hazard(tiled(matmul(8, 8, 8)), Store, removed))


def test_an_access_past_the_end():
    error = hazard(spread(scale(64)), Store, lambda x, _: [x._replace(index=x.index + 1)])
    assert error.kind == "out of bounds"
    assert "thread 31 of block 1 writes B at offset 64" in str(error)


def test_a_misaligned_vector():
    def shifted(copy, _):
        return [copy._replace(source=Load(copy.source.buffer, (ZERO + 1,)))]

    assert hazard(spread(scale(64), 4, 4), nodes.Copy, shifted).kind == "misaligned"


def test_an_index_from_data_is_checked():
    text = "def take(A: f32[4], X: i32[8], B: f32[8]):\n for i in range(8):\n  B[i] = A[X[i]]"
    a, x, b = example_arrays(kernel(text))
    x[5] = -1
    with pytest.raises(wb.BoundsError, match="index -1.*thread 5"):
        wb.build(spread(text), "emulator")(a, x, b)


def traffic(sch):
    (launch,) = wb.build(sch, "emulator").counts()["launches"]
    return {(x["buffer"], x["kind"]): (x["transactions"], x["ideal"]) for x in launch["accesses"]}


@pytest.mark.parametrize("stride, sectors", [(1, 4), (2, 8), (8, 32), (0, 1)])
def test_a_warp_moves_whole_sectors(stride, sectors):
    text = f"def f(A: f32[256], B: f32[32]):\n for i in range(32):\n  B[i] = A[i * {stride}]"
    assert traffic(spread(text))["A", "read"] == (sectors, 4 if stride else 1)


@pytest.mark.parametrize("is_padded, passes", [(False, 32), (True, 1)])
def test_a_column_of_a_shared_tile_lies_in_one_bank_until_padded(is_padded, passes):
    text = "def t(A: f32[32, 32], B: f32[32, 32]):\n for i, j in grid(32, 32):\n  B[i, j] = A[j, i]"
    sch = wb.Schedule(kernel(text))
    block = sch.add_unit_loop("i")
    tile = sch.cache_read("B", 0, "shared")
    sch.compute_at(tile, block)
    sch.bind(block, "blockIdx.x")
    for each in (tile, "B"):
        sch.bind(sch.get_loops(each)[-1], "threadIdx.x")
    if is_padded:
        sch.storage_align(tile, 0, 0, 32, 1)
    assert traffic(sch)["A_shared", "read"] == (32 * passes, 32)
    assert wb.build(sch, "emulator").counts()["bank_conflicts"] == 32 * (passes - 1)


def test_counts_and_the_thread_map_are_plain_data_and_leave_arrays_alone():
    run = wb.build(spread(scale(64)), "emulator")
    a, b = example_arrays(run.kernel)
    before = b.copy()
    assert json.loads(json.dumps(run.counts(a, b)))["coalescing"] == 1
    reads = json.loads(json.dumps(run.thread_map(a, b)))[0]
    assert reads["touches"] == [[n, n, 0] for n in range(32)]
    assert (b == before).all()


def test_an_estimate_ranks_and_is_never_a_time():
    text = matmul(256, 256, 64)
    plain = wb.Schedule(kernel(text))
    plain.bind("i", "threadIdx.x")
    plain.bind("j", "blockIdx.x")
    runs = [wb.build(sch, "emulator") for sch in (tiled(text, 16, 16), plain)]
    assert runs[0].estimate() < runs[1].estimate() / 2
    assert (
        runs[0].counts(blocks=2)["global_transactions"] == runs[0].counts()["global_transactions"]
    )
    with pytest.raises(wb.RunError, match="cannot tell how long"):
        runs[0].measure()
