"""Bound loops keep their sequential meaning, or are refused with a reason."""

import pytest

import workbench as wb
from tests.gpu.examples import (
    REVERSE,
    agrees,
    matmul,
    multiplies,
    reversal,
    row_sum,
    scale,
    spread,
    tiled,
)
from tests.support import check, kernel
from workbench.lower.gpu import nodes
from workbench.space.catalog import RejectedError, postprocess


def count(run, kind):
    found = [leaf for launch in run.program.launches for leaf in nodes.leaves(launch.body)]
    return sum(isinstance(leaf, kind) for leaf in found)


@pytest.mark.parametrize("sizes", [(16, 16, 16), (13, 10, 11)])
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_cooperative_fetch_has_its_barriers_outside_tail_guards(sizes, stages):
    sch = tiled(matmul(*sizes), stages=stages)
    check(sch, matmul(*sizes), targets=("emulator",))
    run = wb.build(sch, "emulator")
    assert count(run, nodes.Barrier) == (2 if stages == 1 else 1)
    assert {x.size for x in run.program.launches[0].shared_offsets} == {32 * stages}


@pytest.mark.parametrize("arch, is_async", [("sm_75", False), ("sm_80", True)])
def test_double_buffering_copies_asynchronously_where_it_can(arch, is_async):
    run = multiplies(tiled(matmul(16, 16, 24), stages=2), wb.Target("emulator", arch=arch))
    assert ("cp.async" in run.source("cuda")) == is_async


def test_more_stages_than_iterations():
    multiplies(tiled(matmul(8, 8, 8), stages=4))


def test_double_buffer_refusals():
    sch = wb.Schedule(kernel(matmul(8, 8, 8)))
    fetch = sch.cache_read("C", 0, "shared")
    for arguments, reason in [
        (("C",), "not in shared"),
        ((fetch,), "no serial loop"),
        ((fetch, 1), "stages"),
    ]:
        with pytest.raises(wb.ScheduleError, match=reason):
            sch.double_buffer(*arguments)


def test_a_fetch_that_is_not_shared_out_runs_in_one_thread():
    sch = spread(scale(70))
    sch.compute_at(sch.cache_read("B", 0, "shared"), "i_1")
    assert "thread_x == 0" in agrees(sch, scale(70)).source("cuda")


def test_a_shared_tile_placed_before_binding_is_kept_for_each_thread():
    sch = wb.Schedule(kernel(matmul(8, 8, 8)))
    sch.compute_at(sch.cache_read("C", 0, "shared"), "C.j")
    sch.bind(sch.fuse(*sch.get_loops("C")[:2]), "threadIdx.x")
    assert multiplies(sch).program.launches[0].shared_bytes == 64 * 8 * 4


def test_virtual_threads_interleave_and_share_what_they_have_in_common():
    sch = wb.Schedule(kernel(matmul(8, 16, 8)))
    result = sch.cache_write("C", 0, "local")
    virtual, thread = sch.split("C.j", [4, 4])
    sch.reverse_compute_at(result, thread)
    sch.compute_at(sch.cache_read("C", 0, "local"), "C.k")
    for loop, axis in (("C.i", "blockIdx.x"), (virtual, "vthread"), (thread, "threadIdx.x")):
        sch.bind(loop, axis)
    (launch,) = multiplies(sch).program.launches
    assert launch.geometry.threads == 4
    assert {x.name: x.size for x in launch.allocations} == {"C_local": 4, "A_local": 1}


@pytest.mark.parametrize("scope", ["shared", "shared.dyn", "global"])
def test_threads_trade_values_across_a_barrier(scope):
    assert count(agrees(reversal(scope), REVERSE), nodes.Barrier) == 1


def test_a_local_buffer_read_by_another_thread_is_refused():
    with pytest.raises(wb.BuildError, match="T_local is local.*another thread"):
        wb.build(reversal("local"), "emulator")


def test_a_local_buffer_read_by_its_own_thread_in_a_later_loop_is_one_register():
    text = REVERSE.replace("39 - j", "j")
    sch = wb.Schedule(kernel(text))
    reversal("local").trace.apply_to_schedule(sch)
    assert [x.size for x in agrees(sch, text).program.launches[0].allocations] == [1]


def test_shared_memory_does_not_outlast_a_launch():
    sch = wb.Schedule(kernel(scale(32)))
    sch.bind(sch.get_loops(sch.cache_read("B", 0, "shared"))[0], "threadIdx.x")
    sch.bind("B.i", "threadIdx.x")
    with pytest.raises(wb.BuildError, match="A_shared.*one launch"):
        wb.build(sch, "emulator")


def test_blocks_cannot_trade_values():
    sch = wb.Schedule(kernel(REVERSE))
    for loop, axis in (("b", "threadIdx.x"), ("i", "blockIdx.x"), ("j", "blockIdx.x")):
        sch.bind(loop, axis)
    with pytest.raises(wb.BuildError, match="another block"):
        wb.build(sch, "emulator")


def test_a_sequential_loop_around_blocks_launches_them_in_turn():
    sch = wb.Schedule(kernel(REVERSE))
    sch.bind("i", "blockIdx.x")
    sch.bind("j", "blockIdx.x")
    assert len(list(agrees(sch, REVERSE).program.sequence())) == 6


@pytest.mark.parametrize("axis", ["threadIdx.x", "blockIdx.x"])
def test_one_axis_cannot_stand_for_two_nested_loops(axis):
    sch = wb.Schedule(kernel(matmul(4, 4, 4)))
    sch.bind("i", axis)
    with pytest.raises(wb.ScheduleError, match=f"both bound to {axis}"):
        sch.bind("j", axis)


@pytest.mark.parametrize(
    "threads, rows", [(32, 1), (8, 4), (8, 5), (96, 2), (13, 1), (128, 1), (2, 3)]
)
@pytest.mark.parametrize("axes", ["xy", "yx"])
def test_cross_thread_reduction(threads, rows, axes):
    text = row_sum(5, 131, "i32")
    sch = wb.Schedule(kernel(text))
    block, row = sch.split("i", [None, rows])
    sch.bind(block, "blockIdx.x")
    sch.bind(row, f"threadIdx.{axes[1]}")
    sch.bind(sch.split("k", [None, threads])[1], f"threadIdx.{axes[0]}")
    run = agrees(sch, text)
    if threads == 32:
        assert (count(run, nodes.Shuffle), count(run, nodes.Barrier)) == (5, 0)


@pytest.mark.parametrize("offset, loaded", [(0, 8), (1, None), (2, 2), (4, 4)])
def test_a_vector_load_of_f16_is_only_as_wide_as_its_alignment(offset, loaded):
    text = scale(64, "f16", offset)
    (launch,) = agrees(spread(text, 4, 8), text).program.launches
    copies = [x for x in nodes.leaves(launch.body) if isinstance(x, nodes.Copy)]
    assert {x.source.buffer.name: x.count for x in copies}.get("A") == loaded


@pytest.mark.parametrize("size", [10, 127, 124])
def test_a_vector_keeps_the_tail_guard(size):
    agrees(spread(scale(size), 4, 4), scale(size))


@pytest.mark.parametrize(
    "size, axis, message",
    [
        (1025, "threadIdx.x", "1,025 threads in a block.*1,024"),
        (65, "threadIdx.z", "threadIdx.z.*64"),
        (65536, "blockIdx.y", "blockIdx.y.*65,535"),
        (65536, "blockIdx.z", "blockIdx.z.*65,535"),
    ],
)
def test_limits_on_threads_and_blocks(size, axis, message):
    sch = wb.Schedule(kernel(scale(size)))
    sch.bind("i", axis)
    with pytest.raises(wb.BuildError, match=message):
        wb.build(sch, wb.Target("cuda", arch="sm_80"))
    with pytest.raises(RejectedError, match=message) as rejection:
        postprocess(sch, wb.Target("emulator"))
    assert rejection.value.postprocessor == "gpu_limits"


def test_the_limit_on_shared_memory_depends_on_the_architecture():
    sch = tiled(matmul(32, 32, 2048), tile=32, depth=512)
    assert (
        wb.build(sch, wb.Target("emulator", arch="sm_80")).program.launches[0].shared_bytes
        == 1 << 17
    )
    with pytest.raises(wb.BuildError, match="131,072 bytes of shared memory.*sm_86"):
        wb.build(sch, wb.Target("emulator", arch="sm_86"))


@pytest.mark.parametrize("target", ["emulator", wb.Target("cuda", arch="sm_80")])
def test_an_unbound_kernel_is_named(target):
    with pytest.raises(wb.BuildError, match="scale.*default_schedule"):
        wb.build(kernel(scale(8)), target)


def hand_tensorized(warp_axis="threadIdx.y"):
    sch = wb.Schedule(kernel(matmul(32, 16, 32, "f16", "f32")))
    store = sch.cache_write("C", 0, "wmma.accumulator")
    i, j, k = sch.get_loops("C")
    (i_0, i_1), (k_0, k_1) = sch.split(i, [None, 16]), sch.split(k, [None, 16])
    sch.reorder(i_0, k_0, i_1, j, k_1)
    sch.reverse_compute_at(store, i_0)
    for operand, side in enumerate("ab"):
        load = sch.cache_read("C", operand, f"wmma.matrix_{side}")
        sch.compute_at(load, k_0)
        sch.tensorize(sch.get_loops(load)[-2], f"wmma_load_16x16x16_f16_{side}_global")
    sch.bind(i_0, warp_axis)
    sch.tensorize(sch.get_loops(sch.decompose_reduction("C", k_0))[-2], "wmma_fill_16x16x16_f32")
    sch.tensorize(i_1, "wmma_sync_16x16x16_f16f16f32")
    sch.tensorize(sch.get_loops(store)[-2], "wmma_store_16x16x16_f32_global")
    return sch


def test_tensorizing_by_hand():
    assert multiplies(hand_tensorized()).counts()["tile_products"] == 4
    with pytest.raises(wb.BuildError, match="a whole warp"):
        wb.build(hand_tensorized("threadIdx.x"), "emulator")


def test_a_fragment_has_no_single_elements():
    sch = wb.Schedule(kernel(scale(32)))
    sch.bind("i", "blockIdx.x")
    sch.compute_at(sch.cache_read("B", 0, "wmma.matrix_a"), "B.i")
    with pytest.raises(wb.BuildError, match="fragment"):
        wb.build(sch, "emulator")


def test_virtual_threads_stay_inside_a_loop_that_they_depend_on():
    text = "def f(A: i32[5, 5]):\n for i, j in grid(4, 4):\n  A[i, j + 1] += A[i + 1, j]"
    sch = wb.Schedule(kernel(text))
    sch.unroll("i")
    sch.bind("j", "vthread.x")
    agrees(wb.default_schedule(sch, "emulator"), text)


def test_threads_do_not_combine_a_reduction_that_starts_again():
    text = """
def f(A: i32[3, 8], S: i32[1]):
    for t in range(3):
        S[0] = 0
        for k in range(8):
            S[0] += A[t, k]
"""
    sch = wb.Schedule(kernel(text))
    with pytest.raises(wb.ScheduleError):
        sch.bind("t", "threadIdx.y")
    sch.bind("k", "threadIdx.x")
    agrees(sch, text)
