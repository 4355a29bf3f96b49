"""Pictures of what one warp does, from the emulator: for a cell, and for the explorer's tab.

`requests` reads the emulator's record, and `warps` and `tiles` draw it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.api import build
from workbench.errors import ArgumentError
from workbench.runtime.emulated import EmulatedExecutable
from workbench.target import Target, as_target
from workbench.ui.gpu_pictures.requests import FirstBlock, first_block
from workbench.ui.gpu_pictures.tiles import tiles_svg
from workbench.ui.gpu_pictures.warps import request_svg
from workbench.ui.shared.drawing import Picture, arranged, on_paper

__all__ = ["tile_picture", "warp_picture"]


def _first_blocks(
    schedules: object, target: Target | str, sizes: Mapping[str, Any] | None
) -> dict[str, FirstBlock]:
    chosen, found = as_target(target), {}
    if not chosen.is_gpu:
        raise ArgumentError(f'Only a GPU has warps. Use the target "emulator", not {target!r}.')
    for name, each in (schedules if isinstance(schedules, Mapping) else {"": schedules}).items():
        run = build(each, Target("emulator", arch=chosen.arch))
        if not isinstance(run, EmulatedExecutable):
            raise ArgumentError("A picture shows one kernel. Choose it, as in sch.mod[name].")
        found[str(name)] = first_block(run, run.arrays_to_try((), sizes))
    if not found:
        raise ArgumentError("There is no schedule to draw.")
    return found


def _picture(panels: list[tuple[str, str, str]]) -> Picture:
    """Each panel has a label, what it says, and its drawing."""
    words = "\n".join(f"{label and f'{label}: '}{said}" for label, said, _ in panels)
    return Picture(on_paper(arranged([drawing for *_, drawing in panels], 2)), words)


def warp_picture(
    schedules: object,
    buffer: str | None = None,
    kind: str | None = None,
    *,
    target: Target | str = "emulator",
    sizes: Mapping[str, Any] | None = None,
) -> Picture:
    """For each buffer, the request of one warp that wastes the most, in sectors or in banks.

    `schedules` is a schedule, or a dict of them by name. `buffer` keeps to one buffer, and `kind`
    to "read" or "write".
    """
    if kind not in (None, "read", "write"):
        raise ArgumentError(f'kind is "read" or "write", not {kind!r}.')
    panels = []
    for label, block in _first_blocks(schedules, target, sizes).items():
        chosen = [
            x for x in block.accesses if buffer in (None, x.buffer.name) and kind in (None, x.kind)
        ]
        if not chosen:
            there = ", ".join(each.title for each in block.accesses) or "touches no memory"
            raise ArgumentError(
                f"{label or 'The schedule'} has no {kind or 'use'} of {buffer or 'a buffer'} in "
                f"global or shared memory. It {there}."
            )
        panels += [
            (label, f"{x.title}: {x.worst.verdict}", request_svg(x.worst, label)) for x in chosen
        ]
    return _picture(panels)


def tile_picture(
    schedules: object,
    *,
    target: Target | str = "emulator",
    sizes: Mapping[str, Any] | None = None,
) -> Picture:
    """The tensor-core tiles that one warp owns, and how many it loads for each product.

    `schedules` is a schedule, or a dict of them by name.
    """
    panels = []
    for label, block in _first_blocks(schedules, target, sizes).items():
        if not block.tiles:
            raise ArgumentError(f"{label or 'The schedule'} uses no tensor cores: see tensorize.")
        panels += [(label, f"{x.title}: {x.verdict}", tiles_svg(x, label)) for x in block.tiles]
    return _picture(panels)
