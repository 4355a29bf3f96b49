"""The form for a primitive's arguments, made from its declaration; and reading one back."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.analysis.intrinsics import declared
from workbench.errors import ArgumentError
from workbench.ir.expr import Buffer
from workbench.ir.expr_text import expr_text
from workbench.ir.index import LONG
from workbench.ir.printer import literal
from workbench.ir.program import Block, Kernel, Loop, blocks_in
from workbench.ir.tree import all_loops, site_of
from workbench.schedule.editing import Knob, changed_kernel, given_arguments
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import ROOT, Elsewhere, Sampled, find, unique_name
from workbench.schedule.history import State
from workbench.schedule.primitive import PRIMITIVES
from workbench.schedule.primitives.packing import operands
from workbench.schedule.primitives.tensorization import fitting_intrinsics
from workbench.ui.explorer.code import Json, loop_length
from workbench.ui.explorer.sizes import Sizes

_TEXTS = ("str", "IndexMap")
#: Offered for text arguments, by the end of their name. Any other text can be typed.
_SUGGESTIONS = {
    "scope": ["global", "local", "shared"],
    "thread_axis": [f"{kind}.{axis}" for kind in ("blockIdx", "threadIdx") for axis in "xyz"],
}
_TILE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)


def summary_of(name: str) -> str:
    """What a primitive does and when it is legal: its docstring, short of any example."""
    paragraphs = inspect.cleandoc(PRIMITIVES[name].function.__doc__ or "").split("\n\n")
    prose = [each for each in paragraphs[:2] if not each.startswith(" ") and "\n  " not in each]
    return " ".join(" ".join(each.split()) for each in prose if not each.endswith(":"))


def _found(kernel: Kernel, arguments: Mapping[str, Any], key: str, kind: type) -> Any:
    try:
        return find([kernel], str(arguments.get(key)), (kind,))[1]
    except ScheduleError:
        return None


def _sliders(factors: Sequence[int | None], extent: int) -> Json:
    """An open loop is offered every tile size, since its schedule has to serve every length."""
    most = extent if extent < LONG else _TILE_SIZES[-1]
    return {
        "sizes": sorted({most, *(size for size in _TILE_SIZES if size < most)}),
        "value": [{"size": each, "isKnob": isinstance(each, Sampled)} for each in factors],
    }


def _factors(value: Any, kernel: Kernel, loop: Loop | None, sizes: Sizes) -> Json:
    """The levels of one loop."""
    factors = list(value or [None, 2])
    if None not in factors:
        factors[0] = None  # So that the others can be dragged freely, and still cover the loop.
    extent = loop.extent if loop else _TILE_SIZES[-1]
    length = loop_length(kernel, loop, sizes) if loop else None
    return {"control": "factors", "extent": length, **_sliders(factors, extent)}


def _tile_sizes(value: Any, kernel: Kernel, loops: Sequence[str]) -> Json:
    """A size for each of the step's loops."""
    extents = [x.extent for x in all_loops(kernel) if unique_name(kernel, x) in loops]
    return {"control": "sizes", **_sliders(value or (), max(extents, default=_TILE_SIZES[-1]))}


def _buffer(key: str, annotation: str, value: Any, block: Block) -> Json:
    reads, written = [each.name for each in block.reads], [block.buffer.name]
    names = reads + written if annotation == "BufferChoice" else reads if "read" in key else written
    if isinstance(value, list | tuple):
        value = (reads if value[0] == "read" else written)[value[1]]
    elif isinstance(value, int) and value < len(names):
        value = names[value]
    return {"control": "choice", "choices": list(dict.fromkeys(names)), "value": value}


def _operands(block: Block) -> list[str]:
    """The elements that a block reads, over its loops, as the listing shows them."""
    return [expr_text(load.substitute(block.binding_of)) for load in operands(block)]


def _maps(value: Any, loop: Loop) -> Json:
    """A function for each block under a loop."""
    names = [block.name for block in blocks_in(loop.body)]
    return {"control": "maps", "labels": names, "value": list(map(str, value or [""] * len(names)))}


def _position_example(kernel: Kernel, loop: Loop) -> str:
    """An iteration of a loop, as a function of the loops around it."""
    around = [each.name for each in site_of(kernel, loop).loops]
    position = around[-1] if around else loop.var.start + 1
    return f"lambda {', '.join(around)}".strip() + f": {position}"


def _text(
    kernel: Kernel, parameter: inspect.Parameter, value: Any, arguments: Mapping[str, Any]
) -> Json:
    loop = _found(kernel, arguments, "loop", Loop)
    key, is_optional = parameter.name, parameter.default is None
    offered = next((each for end, each in _SUGGESTIONS.items() if key.endswith(end)), [])
    if key == "buffer":
        offered = [each.name for each in kernel.buffers]
    elif key == "tensor_intrin":
        nest = _found(kernel, arguments, "block_or_loop", Loop)
        own = [each.name for each in declared()]
        offered = [*dict.fromkeys([*(fitting_intrinsics(nest) if nest else ()), *own])]
    elif key == "at" and loop:
        offered = [_position_example(kernel, loop)]
    is_text = parameter.annotation.removesuffix(" | None") in _TEXTS
    hint = ", or ".join(["automatic", *offered[:1]]) if is_optional else ""
    text = "" if value is None else str(value) if is_text else literal(value)
    return {"control": "text", "choices": offered, "value": text, "hint": hint}


def _control(
    kernel: Kernel,
    name: str,
    parameter: inspect.Parameter,
    arguments: Mapping[str, Any],
    sizes: Sizes,
) -> Json:
    key, annotation = parameter.name, parameter.annotation.removesuffix(" | None")
    value = arguments.get(key, None if parameter.default is parameter.empty else parameter.default)
    kinds = PRIMITIVES[name].types[key].names
    loop, block = _found(kernel, arguments, "loop", Loop), _found(kernel, arguments, "block", Block)
    if Loop in kinds or Block in kinds:
        known: tuple[Loop | Block, ...] = (*kernel.blocks, *all_loops(kernel))
        names = [unique_name(kernel, each) for each in known if type(each) in kinds]
        if annotation == "Region" and isinstance(value, str):
            value = [value]
        if annotation.startswith(("list[", "Region")) or parameter.kind is parameter.VAR_POSITIONAL:
            return {"control": "sequence", "choices": names, "value": value or []}
        unset = [None] if parameter.default is None else []
        return {"control": "choice", "choices": [*unset, *names], "value": value}
    if (name, key) == ("split", "factors"):
        return _factors(value, kernel, loop, sizes)
    if key == "factors" and "loops" in arguments:
        return _tile_sizes(value, kernel, arguments["loops"])
    if annotation == "bool":
        return {"control": "flag", "value": bool(value)}
    if Buffer in kinds and block:
        return _buffer(key, annotation, value, block)
    if name == "privatize" and loop:
        written = list(dict.fromkeys(each.buffer.name for each in blocks_in(loop.body)))
        return {"control": "choice", "choices": written, "value": value or written[0]}
    if key == "operand" and block:
        labels = _operands(block)
        choices = list(range(len(labels)))
        return {"control": "choice", "choices": choices, "labels": labels, "value": value or 0}
    if annotation == "list[IndexMap]" and loop:
        return _maps(value, loop)
    return _text(kernel, parameter, value, arguments)


def _is_amount(parameter: inspect.Parameter) -> bool:
    """A factor, a count or the like, which matters even where it is left at its default."""
    return type(parameter.default) is int and parameter.default > 0


def form(
    kernel: Kernel, name: str, arguments: Mapping[str, Any], sizes: Sizes, place: str = ""
) -> Json:
    """The fields for a step, filled in with `arguments`, in which names stand for places.

    Fields that are seldom wanted are tucked away, as is a first one that holds the `place` which
    was clicked.
    """
    fields: list[Json] = []
    for key, parameter in PRIMITIVES[name].signature.parameters.items():
        field = _control(kernel, name, parameter, arguments, sizes)
        is_flag_or_index = type(parameter.default) in (bool, int) and not _is_amount(parameter)
        is_rare = is_flag_or_index or (parameter.default is None and field["control"] == "sequence")
        is_clicked = not fields and field["value"] == place
        is_tucked = is_clicked or (is_rare and key not in arguments)
        fields.append(field | {"name": key, "isTucked": is_tucked})
    return {"name": name, "about": summary_of(name), "fields": fields}


def first_arguments(kernel: Kernel, name: str, place: Loop | Block) -> Json:
    """For a step that has no suggestion at a place: just the place."""
    first = next(iter(PRIMITIVES[name].signature.parameters.values()))
    own = unique_name(kernel, place)
    is_list = first.kind is first.VAR_POSITIONAL or first.annotation.startswith("list[")
    return {first.name: [own] if is_list else own}


def _named(kernel: Kernel, value: Any) -> Any:
    if isinstance(value, list):
        return [_named(kernel, each) for each in value]
    if isinstance(value, Loop | Block):
        return unique_name(kernel, value)
    return (
        ROOT if isinstance(value, Kernel) else value.name if isinstance(value, Elsewhere) else value
    )


def form_of_step(step: State, sizes: Sizes) -> Json:
    """The form of a step that was taken, filled in as it was."""
    assert step.instruction is not None
    kernel = changed_kernel(step)
    arguments = {key: _named(kernel, value) for key, value in given_arguments(step).items()}
    return form(kernel, step.instruction.name, arguments, sizes)


def other_arguments(step: State) -> tuple[str, bool]:
    """What a step's own words leave out, as in "buffer A, scope local"; and if any is a knob."""
    assert step.instruction is not None
    if (declared := PRIMITIVES.get(step.instruction.name)) is None:
        return "", False
    kernel, given = changed_kernel(step), given_arguments(step)
    block, parts = given.get("block"), []
    for key, parameter in declared.signature.parameters.items():
        value = given.get(key, parameter.default)
        if f"{{{key}}}" in declared.action or not (key in given or _is_amount(parameter)):
            continue
        word = key.removesuffix("_index").rpartition("_")[2]
        if Buffer in declared.types[key].names and isinstance(block, Block):
            value = _buffer(key, parameter.annotation, value, block)["value"]
            if value == block.name:
                continue
        elif key == "operand" and isinstance(block, Block):
            value = _operands(block)[value]
        elif Block in declared.types[key].names:
            word = key.replace("_", " ")
        text = _named(kernel, value)
        text = f"[{', '.join(map(str, text))}]" if isinstance(text, list) else text
        is_plain = key == "factors" or parameter.annotation == "IndexMap"
        parts.append(key if value is True else str(text) if is_plain else f"{word} {text}")
    numbers = [x for each in given.values() for x in (each if isinstance(each, list) else [each])]
    return ", ".join(parts), any(isinstance(each, Sampled) for each in numbers)


def _factor(entry: Json, field: Json) -> Any:
    size = entry["size"]
    if not entry["isKnob"] or not isinstance(size, int):
        return size
    return Knob(size, tuple(each for each in field["sizes"] if size / 8 <= each <= size * 8))


def _typed(text: str, parameter: inspect.Parameter) -> Any:
    if not text.strip() and parameter.default is not parameter.empty:
        return parameter.default
    if parameter.annotation.removesuffix(" | None") in _TEXTS:
        return text
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if text.strip().isidentifier():
            return text.strip()
        raise ArgumentError(
            f"{parameter.name} must be a number, a name or a list of those, not {text!r}."
        ) from None


def read(filled: Json, only_changed_from: Json | None = None) -> Json:
    """The arguments in a form that came back from the page. Nothing in it is executed."""
    parameters = PRIMITIVES[filled["name"]].signature.parameters
    old = {each["name"]: each["value"] for each in (only_changed_from or {}).get("fields", ())}
    arguments = {}
    for field in filled["fields"]:
        key, value = field["name"], field["value"]
        if key in old and old[key] == value:
            continue
        if field["control"] in ("factors", "sizes"):
            value = [_factor(entry, field) for entry in value]
        elif field["control"] == "text":
            value = _typed(value, parameters[key])
        elif parameters[key].annotation == "Region" and len(value) == 1:
            value = value[0]
        elif value == [] and parameters[key].default is None:
            value = None
        arguments[key] = value
    return arguments
