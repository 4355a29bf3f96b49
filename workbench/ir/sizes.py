"""Open sizes in a kernel: finding them, and fixing them.

A kernel with open sizes is one of fixed size in which each open axis and loop has its greatest
length, and guards keep every block to the sizes of the call. So what holds of all its iterations
holds at every size.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.errors import ArgumentError
from workbench.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Load,
    indices_of,
    rebuild,
    split_condition,
    walk,
)
from workbench.ir.expr_text import expr_text, index_text
from workbench.ir.guards import NEVER, Guards, equal, tidy
from workbench.ir.index import LONG, MAX_SIZE, Div, Index, Mod, Opaque, Size, Var, combined
from workbench.ir.node import per_node
from workbench.ir.program import (
    Block,
    Kernel,
    Module,
    Statement,
    blocks_in,
    origin_of,
    renamed,
)
from workbench.ir.projection import upper_bounds
from workbench.ir.tree import map_blocks, substitute_loops


def size_atoms(index: Index) -> Iterator[Size]:
    """The sizes in an index, those made from others included."""
    for atom, _ in index.terms:
        if isinstance(atom, Size):
            yield atom
            yield from (each for part in atom.parts for each in size_atoms(part))
        elif isinstance(atom, Div | Mod):
            yield from size_atoms(atom.inner)
        elif isinstance(atom, Opaque):
            yield from sizes_in_expression(atom.expr)


def sizes_in_expression(value: Expr) -> Iterator[Size]:
    return (size for part in walk(value) for x in indices_of(part) for size in size_atoms(x))


@per_node
def _in_block(block: Block) -> frozenset[Size]:
    values = [block.target, block.value, block.condition, *filter(None, [block.init])]
    dims = [dim for buffer in (block.buffer, *block.reads) for dim in buffer.dims]
    indices = (*block.bindings, *block.guards, *block.domain, *dims)
    found = {size for value in values for size in sizes_in_expression(value)}
    return frozenset(found.union(*map(size_atoms, indices)))


@per_node
def sizes_in(kernel: Kernel) -> tuple[Size, ...]:
    """The sizes that a call has to give: those of the parameters in their order, then by name."""
    first = [size for param in kernel.params for dim in param.dims for size in size_atoms(dim)]
    rest = set().union(*map(_in_block, kernel.blocks), *map(sizes_in_expression, kernel.requires))
    found = dict.fromkeys([*first, *sorted(rest, key=lambda size: size.key)])
    return tuple(size for size in found if not size.parts)


def untold_sizes(kernel: Kernel) -> list[Size]:
    """The sizes that follow neither from the shapes of the arguments nor from a scalar."""
    scalars = {param.name for param in kernel.params if param.is_scalar}
    told = {size for size in sizes_in(kernel) if size.name in scalars}
    dims = [dim for param in kernel.params for dim in param.dims]
    while True:
        rests = ([atom for atom, _ in dim.terms if atom not in told] for dim in dims)
        new = {x for rest in rests for x in rest if len(rest) == 1 and x in sizes_in(kernel)}
        if not new:
            return [size for size in sizes_in(kernel) if size not in told]
        told |= {size for size in new if isinstance(size, Size)}


@per_node
def products_in(kernel: Kernel) -> tuple[Size, ...]:
    found = set().union(*map(_in_block, kernel.blocks))
    return tuple(size for size in found if size.parts and size.name == "mul")


def with_sizes(index: Index, values: Mapping[str, Index]) -> Index:
    """An index with some sizes replaced."""
    parts = []
    for atom, factor in index.terms:
        new = Index.of(atom)
        if isinstance(atom, Size) and atom.parts:
            new = combined(atom.name, *(with_sizes(part, values) for part in atom.parts))
        elif isinstance(atom, Size):
            new = values.get(atom.name, new)
        elif isinstance(atom, Div | Mod):
            inner = with_sizes(atom.inner, values)
            new = inner // atom.divisor if isinstance(atom, Div) else inner % atom.divisor
        elif isinstance(atom, Opaque):
            new = expression_with_sizes(atom.expr, values).as_index()
        parts.append((new, factor))
    return Index.sum(parts, index.constant)


def buffer_with_sizes(buffer: Buffer, values: Mapping[str, Index]) -> Buffer:
    return (
        buffer.resized([with_sizes(dim, values) for dim in buffer.dims]) if buffer.dims else buffer
    )


def expression_with_sizes(value: Expr, values: Mapping[str, Index]) -> Expr:
    made = rebuild(
        value, lambda x: expression_with_sizes(x, values), lambda x: with_sizes(x, values)
    )
    if isinstance(made, Load) and isinstance(value, Load):
        return Load(buffer_with_sizes(made.buffer, values), made.indices)
    return made


def replace_sizes(kernel: Kernel, values: Mapping[str, Index]) -> Kernel:
    """A kernel with some sizes replaced. Its loops keep their extents."""

    def indices(given: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(with_sizes(each, values) for each in given)

    def change(block: Block) -> Block:
        return replace(
            block,
            bindings=indices(block.bindings),
            buffer=buffer_with_sizes(block.buffer, values),
            indices=indices(block.indices),
            value=expression_with_sizes(block.value, values),
            guards=tidy(indices(block.guards)),
            domain=tidy(indices(block.domain)),
            condition=expression_with_sizes(block.condition, values),
            init=block.init and expression_with_sizes(block.init, values),
        )

    requires = (expression_with_sizes(each, values) for each in kernel.requires)
    return replace(
        kernel,
        params=tuple(buffer_with_sizes(param, values) for param in kernel.params),
        body=map_blocks(kernel.body, change),
        requires=tuple(each for each in requires if each != TRUE),
    )


def store_guards(block: Block) -> list[Guards]:
    """Where a block's init stores, if it has one, and where its update may; over its loops."""
    values = block.binding_of
    common = [*block.guards, *(guard.substitute(values) for guard in block.domain)]
    implied, rest = split_condition(block.condition.substitute(values))
    update = NEVER if rest == FALSE else tidy([*common, *implied])
    if block.init is None:
        return [update]
    return [tidy([*common, *(x for v in block.reduced for x in equal(values[v], v.start))]), update]


def _shortened(variable: Var, cases: Sequence[Guards]) -> Var:
    """An open variable with the range that some guards leave it, if that is a number."""
    if variable.extent < LONG:
        return variable
    found = [upper_bounds(Index.of(variable), guards) for guards in cases]
    highs = [
        min((x.constant for x in each if not x.terms), default=variable.high) for each in found
    ]
    return variable._replace(extent=max(highs) + 1 - variable.start)


def _tight_block(block: Block) -> Block | None:
    if all(guards == NEVER for guards in store_guards(block)):
        return None
    for position in range(len(block.iterators)):
        old = block.iterators[position]
        own = split_condition(block.condition)[0] if old in block.reduced else ()
        new = _shortened(old, [tidy([*block.domain, *own])])
        if old.extent >= LONG and (loop := block.bindings[position].as_var) and loop.extent < LONG:
            # It keeps its loop's range, since a guard for less would look like the work of a step.
            new = old._replace(extent=loop.high + 1 - old.start)
        elif new.extent >= LONG:
            new = new._replace(extent=min(new.high, block.bindings[position].high) + 1 - new.start)
        new = new._replace(extent=max(new.extent, 1))
        if new != old:
            # What the guards said of the old range they go on saying, where it cut the range off.
            block = replace(
                block.substitute_iterators({old: Index.of(new)}),
                iterators=tuple(new if v == old else v for v in block.iterators),
                reduced=tuple(new if v == old else v for v in block.reduced),
            )
    return block.bound(block.bindings, block.guards)


def _tight(body: Sequence[Statement]) -> tuple[Statement, ...]:
    result: list[Statement] = []
    for each in body:
        if isinstance(each, Block):
            result += filter(None, [_tight_block(each)])
            continue
        variable = _shortened(each.var, [x for b in blocks_in(each.body) for x in store_guards(b)])
        if variable.extent > 0:
            inner = _tight(substitute_loops(each.body, {each.var: Index.of(variable)}))
            result += [replace(each, var=variable, body=inner)] if inner else []
    return tuple(result)


def checked_sizes(owner: str, sizes: Sequence[Size], given: Mapping[str, Any]) -> dict[str, int]:
    """Values that a user gave for some of the sizes."""
    known = {size.name: size for size in sizes}
    for name, value in given.items():
        if name not in known:
            listed = f" It has: {', '.join(known)}." if known else ""
            raise ArgumentError(f"{owner} has no open size called {name}.{listed}")
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not is_whole or not known[name].low <= value <= known[name].high:
            span = f"from {known[name].low:,} to {known[name].high:,}"
            raise ArgumentError(f"The size {name} must be a whole number {span}, not {value!r}.")
    return {name: int(value) for name, value in given.items()}


def unmet_requirement(kernel: Kernel, sizes: Mapping[str, int]) -> str | None:
    """Why a kernel cannot run at some sizes, if it cannot."""
    values = {name: Index.of(value) for name, value in sizes.items()}
    for each in kernel.requires:
        if expression_with_sizes(each, values) == FALSE:
            named = dict.fromkeys(
                size.name for size in sizes_in_expression(each) if size.name in sizes
            )
            shown = " and ".join(f"{name} is {sizes[name]}" for name in named)
            return f"{kernel.name} needs {expr_text(each)}, but {shown}"
    for product in map(Index.of, products_in(kernel)):
        if not (value := with_sizes(product, values)).terms and abs(value.constant) > MAX_SIZE:
            return f"{kernel.name} needs {index_text(product)} to be at most {MAX_SIZE:,}"
    return None


def specialized(kernel: Kernel, given: Mapping[str, Any]) -> Kernel:
    """A kernel, scheduled or not, with some of its sizes fixed and its loops cut to them."""
    sizes = checked_sizes(kernel.name, sizes_in(kernel), given)
    if not sizes:
        return kernel
    if reason := unmet_requirement(kernel, sizes):
        raise ArgumentError(f"{reason}.")
    fixed = replace_sizes(kernel, {name: Index.of(value) for name, value in sizes.items()})
    return replace(fixed, body=_tight(fixed.body))


def size_names(program: Kernel | Module) -> tuple[str, ...]:
    """The open sizes that are no arguments."""
    if isinstance(program, Module):
        return tuple(dict.fromkeys(x for kernel in program.kernels for x in size_names(kernel)))
    if origin := origin_of(program):
        return origin.sizes
    scalars = {param.name for param in program.params if param.is_scalar}
    return tuple(size.name for size in sizes_in(program) if size.name not in scalars)


def specialize(program: Kernel | Module, given: Mapping[str, Any]) -> Kernel | Module:
    """What `specialize` gives a user. A kernel that no step has changed is read again."""
    kernels = program.kernels if isinstance(program, Module) else (program,)
    owner, names = getattr(program, "name", "The module"), size_names(program)
    for param in (each for kernel in kernels for each in kernel.params):
        if param.name in given and param.name not in names:
            raise ArgumentError(f"{param.name} is an argument, not a size. Pass it in the call.")
    sizes = checked_sizes(owner, [*map(Size, names)], given)
    if isinstance(program, Module):
        own = {x: {n: sizes[n] for n in size_names(x) if n in sizes} for x in kernels}
        return Module({x.name: specialize(x, own[x]) for x in kernels})
    if sizes and (origin := origin_of(program)):
        return renamed(origin.read(sizes), program.name)
    return specialized(program, sizes)
