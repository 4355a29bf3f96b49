"""The data of the explorer's pictures: the order of iteration, and GPU threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from workbench.analysis.accesses import Role
from workbench.analysis.exits import has_data_loops
from workbench.analysis.walk import Iteration, dependences, is_broken, moments, walk
from workbench.api import build
from workbench.coach.caches import Cache, caches_of, hits, toy_cache
from workbench.ir.program import Kernel, Loop
from workbench.ir.tree import all_loops, site_of
from workbench.runtime.arguments import example_arrays
from workbench.schedule.handles import unique_name
from workbench.schedule.history import State
from workbench.schedule.miniature import MAX_ITERATIONS, miniature
from workbench.target import Target
from workbench.ui.explorer.code import Json, known_length
from workbench.ui.explorer.sizes import Sizes, fixed, own_sizes
from workbench.ui.explorer.sources import for_gpu
from workbench.ui.gpu_pictures.requests import FirstBlock, first_block
from workbench.ui.gpu_pictures.tiles import tiles_svg
from workbench.ui.gpu_pictures.warps import request_svg
from workbench.ui.shared.drawing import arranged, on_paper

#: The steps whose effect on the order can be drawn even when they are refused.
_MAKES_CONCURRENT = ("parallel", "vectorize", "bind")
DRAWABLE_REFUSALS = ("reorder", *_MAKES_CONCURRENT)
#: How much to draw of a kernel that cannot be scaled down.
_OPENING = 256
#: How many blocks of a GPU launch the emulator runs. Their counts are scaled up.
_SAMPLED_BLOCKS = 16
#: How many of a GPU kernel's pictures a saved notebook keeps.
_STILLS = 4


def _loops(kernel: Kernel, arguments: Mapping[str, Any]) -> list[Loop]:
    names = [x for each in arguments.values() for x in (each if isinstance(each, list) else [each])]
    known = {unique_name(kernel, loop): loop for loop in all_loops(kernel)}
    return [known[name] for name in names if isinstance(name, str) and name in known]


def _axes(points: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each axis, the positions that occur."""
    return [sorted(set(axis)) for axis in zip(*points, strict=True)]


def _buffers(kernel: Kernel, iterations: Sequence[Iteration], is_whole: bool) -> list[Json]:
    touched: dict[str, list[tuple[int, ...]]] = {}
    for iteration in iterations:
        for (name, position), _ in iteration.touches:
            touched.setdefault(name, []).append(position)
    return [
        {
            "name": buffer.name,
            "shape": [known_length(kernel, size) or "?" for size in buffer.shape],
            "axes": [list(range(size)) for size in buffer.shape]
            if is_whole and buffer.size <= MAX_ITERATIONS
            else _axes(touched[buffer.name]),
        }
        for buffer in kernel.buffers
        if buffer.name in touched
    ]


def _misses(
    kernel: Kernel, iterations: Sequence[Iteration], when: Sequence[int], cache: Cache | None
) -> set[tuple[int, int]]:
    """The numbers of the iterations and of their touches that miss, in the order that is drawn."""
    if cache is None:
        return set()
    order = sorted(range(len(iterations)), key=when.__getitem__)
    found = zip(order, hits(kernel, [iterations[n] for n in order], cache), strict=True)
    return {(n, m) for n, touches in found for m, is_hit in enumerate(touches) if not is_hit}


def order_picture(
    state: State,
    name: str,
    sizes: Sizes = (),
    refused: tuple[str, Mapping[str, Any], str] | None = None,
    target: Target | None = None,
) -> Json:
    """Each iteration of a scaled-down kernel: when it runs, what it touches, what it needs.

    `refused` is a step that was not taken, its arguments, and the buffer of its conflict. The
    picture then has the order that the step would give, with the dependences that this breaks.
    With a `target`, each touch also tells whether it misses a simulated cache.
    """
    real = fixed(state.mod[name], sizes)
    small = miniature(state, name, partial(fixed, sizes=sizes))
    kernel = small or real
    iterations, is_whole = walk(kernel, 4 * MAX_ITERATIONS if small else _OPENING)
    step, arguments, buffer = refused or ("", {}, "")
    loops = _loops(kernel, arguments)
    when = moments(
        iterations, loops if step == "reorder" else (), loops if step in _MAKES_CONCURRENT else ()
    )
    # In the picture of a refusal, red is kept for the broken dependences.
    cache = None
    if target and not refused:
        cache = toy_cache(small) if small else caches_of(target)[0]
    missed = _misses(kernel, iterations, when, cache)
    buffers = _buffers(kernel, iterations, is_whole)
    buffer_number = {each["name"]: n for n, each in enumerate(buffers)}
    block_number = {block.id: n for n, block in enumerate(kernel.blocks)}
    return {
        "isScaled": small is not None and small != real,
        "hasDataLoops": has_data_loops(real),
        "isWhole": is_whole,
        "isRefused": refused is not None,
        "cache": cache and f"{cache}.",
        "buffers": buffers,
        "blocks": [
            {
                "name": block.name,
                "iterators": [v.name for v in block.iterators],
                "kinds": [kind.value for kind in block.kinds],
                "loops": [
                    [x.name, known_length(kernel, x.extent)] for x in site_of(kernel, block).loops
                ],
            }
            for block in kernel.blocks
        ],
        "iterations": [
            [
                moment,
                block_number[each.site.node.id],
                each.point,
                each.loops,
                [
                    [buffer_number[name], at, role is not Role.READ, (n, m) in missed]
                    for m, ((name, at), role) in enumerate(each.touches)
                ],
            ]
            for n, (moment, each) in enumerate(zip(when, iterations, strict=True))
        ],
        "dependences": [
            [each.first, each.second, each.kind, each.buffer == buffer and is_broken(each, when)]
            for each in dependences(iterations)
        ],
    }


@lru_cache(maxsize=4)
def _emulated(
    kernel: Kernel, original: Kernel, target: Target, sizes: Sizes
) -> tuple[str, Json, FirstBlock]:
    emulator = Target("emulator", arch=target.arch)
    program, note = for_gpu(kernel, original, emulator, sizes)
    program = fixed(program, sizes)
    run, arrays = build(program, emulator), example_arrays(program, sizes=own_sizes(program, sizes))
    return note, run.counts(*arrays, blocks=_SAMPLED_BLOCKS), first_block(run, arrays)


def threads_picture(kernel: Kernel, original: Kernel, target: Target, sizes: Sizes) -> Json:
    """The emulator's counts, the worst request for each buffer, and the tensor-core tiles."""
    note, counts, block = _emulated(kernel, original, target, sizes)
    pictures = [
        {
            "title": each.title,
            "verdict": each.worst.verdict,
            "excess": each.worst.excess,
            "isShared": each.buffer.scope == "shared",
            "svg": request_svg(each.worst),
            "warp": each.worst.warp,
            "warps": each.warps,
            "access": each.worst.number,
            "accesses": len(each.rows),
        }
        for each in block.accesses
    ]
    tiles = [
        {"title": each.title, "verdict": each.verdict, "excess": 1, "svg": tiles_svg(each)}
        for each in block.tiles
    ]
    return {"note": note, "counts": counts, "pictures": pictures + tiles}


def request_picture(
    kernel: Kernel, original: Kernel, target: Target, sizes: Sizes, choice: Sequence[int]
) -> str:
    """`choice` has the number of one of `threads_picture`'s pictures, of an access and a warp."""
    picture, access, warp = choice
    accesses = _emulated(kernel, original, target, sizes)[2].accesses
    return request_svg(accesses[picture].request(access, warp))


def threads_still(picture: Json) -> list[str]:
    """For a saved notebook: the tiles, and the worst requests."""
    ranked = sorted(picture["pictures"], key=lambda each: ("warp" in each, -each["excess"]))
    return [on_paper(arranged([each["svg"] for each in ranked[:_STILLS]], 2))] if ranked else []
