"""The pictures of one warp say what plain arithmetic on its addresses says."""

from xml.etree import ElementTree

import numpy as np
import pytest

import workbench as wb
from workbench.ir.expr import Buffer
from workbench.ui.gpu_pictures import tile_picture, warp_picture
from workbench.ui.gpu_pictures.requests import Accesses
from workbench.ui.gpu_pictures.warps import RED, request_svg

TRANSPOSE = """
def transpose(A: f32[64, 64], B: f32[64, 64]):
    for i, j in grid(64, 64):
        B[i, j] = A[j, i]
"""
MATMUL = """
def matmul(A: f16[64, 64], B: f16[64, 64], C: f32[64, 64]):
    for i, j in grid(64, 64):
        C[i, j] = 0.0
        for k in range(64):
            C[i, j] += f32(A[i, k]) * f32(B[k, j])
"""


def transposition(is_staged=False, is_padded=False):
    sch = wb.Schedule(wb.parse(TRANSPOSE))
    (i_0, i_1), (j_0, j_1) = sch.split("i", [None, 32]), sch.split("j", [None, 32])
    sch.reorder(i_0, j_0, i_1, j_1)
    axes = "blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"
    for loop, axis in zip((i_0, j_0, i_1, j_1), axes, strict=True):
        sch.bind(loop, axis)
    if is_staged:
        fetch = sch.cache_read("B", 0, "shared")
        sch.compute_at(fetch, j_0)
        for loop, axis in zip(sch.get_loops(fetch)[-2:], axes[2:], strict=True):
            sch.bind(loop, axis)
        if is_padded:
            sch.storage_align(fetch, 0, axis=0, factor=32, offset=1)
    return sch


def tensorized(down, across):
    def as_tiles(block, intrinsic):
        rows, columns = (sch.split(loop, [None, 16]) for loop in sch.get_loops(block)[-2:])
        sch.reorder(columns[0], rows[1])
        sch.tensorize(rows[1], intrinsic)

    sch = wb.Schedule(wb.parse(MATMUL))
    store = sch.cache_write("C", 0, "wmma.accumulator")
    i, j, k = sch.get_loops("C")
    i, j = sch.split(i, [None, down, 16]), sch.split(j, [None, across, 16])
    k = sch.split(k, [None, 16])
    sch.reorder(i[0], j[0], k[0], i[1], j[1], i[2], j[2], k[1])
    sch.reverse_compute_at(store, j[0])
    as_tiles(store, "wmma_store_16x16x16_f32_global")
    for operand, side in enumerate("ab"):
        load = sch.cache_read("C", operand, f"wmma.matrix_{side}")
        sch.compute_at(load, k[0])
        as_tiles(load, f"wmma_load_16x16x16_f16_{side}_global")
    sch.tensorize(sch.get_loops(sch.decompose_reduction("C", k[0]))[-2], "wmma_fill_16x16x16_f32")
    sch.tensorize(i[2], "wmma_sync_16x16x16_f16f16f32")
    sch.bind(i[0], "blockIdx.y")
    sch.bind(j[0], "blockIdx.x")
    return sch


def test_a_column_wastes_sectors():
    assert repr(warp_picture(transposition())).splitlines() == [
        "reads A: 32 sectors, 4 at best",
        "writes B: 4 sectors, coalesced",
    ]


def test_padding_takes_the_red_passes_away():
    before, after = (warp_picture(transposition(True, x), "A_shared", "read") for x in (0, 1))
    assert repr(before) == "reads A_shared: 32 passes, 1 at best"
    assert repr(after) == "reads A_shared: 1 pass, no conflict"
    assert (before.svg.count(f'fill="{RED}" opacity'), after.svg.count(RED)) == (31, 0)


@pytest.mark.parametrize("scope", ["global", "shared"])
def test_as_many_sectors_or_passes_are_drawn_as_the_emulator_counts(scope):
    random = np.random.default_rng(0)
    for dtype, count in [(wb.i8, 1), (wb.f16, 1), (wb.f32, 1), (wb.f32, 2), (wb.f16, 8)] * 8:
        row = np.where(random.random(32) < 0.2, -1, random.integers(0, 200, 32) * count)
        buffer = Buffer("X", (2000,), dtype, scope)
        request = Accesses(buffer, "read", (20, 100), [(count, row)], "").worst
        if scope == "shared":
            assert len(request.passes()) == request.cost
            assert sum(not is_conflict for is_conflict, _ in request.passes()) == request.ideal
        else:
            assert set(request.sectors()) == {x * dtype.bytes // 32 for x in row if x >= 0}
            assert len(request.sectors()) == request.cost
        ElementTree.fromstring(request_svg(request))


@pytest.mark.parametrize(("down", "across"), [(1, 1), (2, 4)])
def test_a_warp_loads_a_row_and_a_column_of_tiles(down, across):
    rate = (down + across) / (down * across)
    said = repr(tile_picture(tensorized(down, across)))
    assert said.endswith(f": {down} × {across}, {rate:g} loads a product")


def test_labels_stay_text_and_what_is_missing_is_named():
    picture = warp_picture({"<b>&\0": transposition()}, "A")._repr_mimebundle_()["image/svg+xml"]
    assert "<b>& : warp 0 reads A" in ElementTree.fromstring(picture).itertext()
    with pytest.raises(wb.Error, match="no write of A in .* It reads A, writes B"):
        warp_picture(transposition(), "A", "write")
    with pytest.raises(wb.Error, match="uses no tensor cores"):
        tile_picture(transposition())
