"""Blocks, loops, kernels and modules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field, replace
from enum import StrEnum
from sys import modules
from typing import Any, NamedTuple, TypeAlias

from workbench import services
from workbench.errors import ArgumentError
from workbench.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Expr,
    Load,
    call,
    cast,
    loads,
    map_index_loads,
    map_loads,
    split_condition,
)
from workbench.ir.guards import Guards, proves, tidy, within
from workbench.ir.index import LONG, Index, Var
from workbench.ir.node import Node, node, per_node, remember
from workbench.ir.operators import COMBINERS
from workbench.ir.origins import Listing, SourceLine
from workbench.ir.solve import determined
from workbench.pytorch import TRACER, untraced

#: Sorted pairs of a key and a value: a number, a string, or a tuple of those.
Annotations: TypeAlias = tuple[tuple[str, Any], ...]
#: Notes on a block read from TVMScript, which only say what the arguments of steps mean. The first
#: gives TVM's order of its buffers: positions in `reads`, "own" or "unused". The second lists the
#: blocks that held it, each with the number of loops outside it, and of their iterations.
READ_ORDER, HELD_BY = "read_order", "held_by"

_ids = itertools.count(1)


def new_id() -> int:
    """An id for a loop or block. Handles refer to it, and it survives `dataclasses.replace`."""
    return next(_ids)


class LoopKind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unrolled"
    THREAD = "thread_binding"


class IteratorKind(StrEnum):
    SPATIAL = "spatial"
    REDUCE = "reduce"
    SEQUENTIAL = "sequential"


@node
class Block(Node):
    """One store, with its own iterators and their bindings to the loops around it.

    At each point of the loops where `guards` hold, the iterators take the values of `bindings`.
    Then, if `domain` holds: the target is set to `init` if every iterator in `reduced` is at its
    start, and next it is set to `value` if `condition` holds.

    `bindings` and `guards` are over loop variables, and are all that loop primitives change.
    The other fields are over the iterators. `guards`, or an open size, always keep the bindings in
    range: build them with `bound`.
    """

    name: str
    iterators: tuple[Var, ...]
    bindings: tuple[Index, ...]
    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr
    guards: Guards = ()
    domain: Guards = ()
    condition: Expr = TRUE
    init: Expr | None = None
    reduced: tuple[Var, ...] = ()
    annotations: Annotations = ()
    id: int = field(default_factory=new_id, compare=False, repr=False)
    #: None if no source line stands for it, as for most that a step makes.
    source: SourceLine | None = field(default=None, compare=False, repr=False)

    @property
    def target(self) -> Load:
        return Load(self.buffer, self.indices)

    @property
    def binding_of(self) -> dict[Var, Index]:
        return dict(zip(self.iterators, self.bindings, strict=True))

    @property
    def kinds(self) -> tuple[IteratorKind, ...]:
        """What each iterator does. Inferred, and only a guide: dependences decide legality."""
        return _kinds(self)

    @property
    def accumulation(self) -> tuple[str, Expr] | None:
        """The combiner and operand, if the block is `target = combiner(target, operand)`."""
        return _accumulation(self)

    @property
    def loads(self) -> tuple[Load, ...]:
        """Every load in the statement, over the iterators."""
        return _loads(self)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        """The buffers read, in order of appearance. A reduction with an init omits its own."""
        return _reads(self)

    def iterators_of(self, kind: IteratorKind) -> tuple[Var, ...]:
        return tuple(v for v, its in zip(self.iterators, self.kinds, strict=True) if its is kind)

    def loops_of(self, iterators: Iterable[Var]) -> frozenset[Var]:
        """The loop variables that some iterators are bound to."""
        bindings = self.binding_of
        return frozenset().union(*(bindings[iterator].variables for iterator in iterators))

    def bound(self, bindings: Iterable[Index], guards: Iterable[Index] = ()) -> Block:
        """The block with other bindings and guards, plus the guards that keep it in range."""
        bindings, guards = tuple(bindings), tidy(guards)
        limits = [
            guard
            for binding, iterator in zip(bindings, self.iterators, strict=True)
            if binding.low < iterator.low or binding.high > iterator.high
            for guard in within(binding, iterator)
            if not proves(guards, guard)
        ]
        needed = (x for x in (*guards, *limits) if not self._sizes_imply(x, bindings))
        return replace(self, bindings=bindings, guards=tidy(needed))

    def _sizes_imply(self, guard: Index, bindings: tuple[Index, ...]) -> bool:
        """Whether the guard only says that an iterator is below the greatest open size."""
        if guard.constant < LONG:
            return False
        values = dict(zip(self.iterators, bindings, strict=True))
        own = (*self.domain, *split_condition(self.condition)[0])
        sized = (x for x in own if any(not atom.variables for atom, _ in x.terms))
        return proves([each.substitute(values) for each in sized], guard)

    def substitute_loops(self, values: Mapping[Var, Index], guards: Guards = ()) -> Block:
        """The block after loop variables are replaced, with further guards."""
        return self.bound(
            (binding.substitute(values) for binding in self.bindings),
            [*(guard.substitute(values) for guard in self.guards), *guards],
        )

    def substitute_iterators(self, values: Mapping[Var, Index]) -> Block:
        """The block with iterators replaced in its statement; the caller rebinds it."""
        return replace(
            self,
            indices=tuple(index.substitute(values) for index in self.indices),
            value=self.value.substitute(values),
            domain=tidy(guard.substitute(values) for guard in self.domain),
            condition=self.condition.substitute(values),
            init=None if self.init is None else self.init.substitute(values),
        )

    def map_loads(self, change: Callable[[Load], Expr]) -> Block:
        """The block with every load replaced, wherever it stands."""
        return replace(
            self,
            indices=tuple(map_index_loads(index, change) for index in self.indices),
            value=map_loads(self.value, change),
            condition=map_loads(self.condition, change),
            init=None if self.init is None else map_loads(self.init, change),
        )

    def map_accesses(self, change: Callable[[Load], Load]) -> Block:
        """The block with every load, and its target, moved to another element."""
        block = self.map_loads(change)
        target = change(block.target)
        return replace(block, buffer=target.buffer, indices=target.indices)


@per_node
def _loads(block: Block) -> tuple[Load, ...]:
    parts = [block.condition, block.value] + ([] if block.init is None else [block.init])
    return (*(load for part in parts for load in loads(part)), *loads(block.target)[1:])


@per_node
def _reads(block: Block) -> tuple[Buffer, ...]:
    buffers = dict.fromkeys(load.buffer for load in block.loads)
    if block.init is not None and block.accumulation:
        buffers.pop(block.buffer, None)
    return tuple(buffers)


@per_node
def _accumulation(block: Block) -> tuple[str, Expr] | None:
    value, dtype = block.value, block.buffer.dtype
    if isinstance(value, Call) and value.op == "cast":
        # `total += x` with a wider x computes in the wider type, then narrows.
        wide = value.args[0]
        if wide.dtype.kind == dtype.kind or (wide.dtype.is_integer and dtype.is_integer):
            if dtype.is_float or not (isinstance(wide, Call) and wide.op in ("min", "max")):
                value = wide
    if not isinstance(value, Call) or sum(x.buffer == block.buffer for x in block.loads) != 1:
        return None
    found = combined_operand(value, cast(block.target, value.dtype))
    return found and (found[0], cast(found[1], dtype))


def combined_operand(value: Expr, own: Expr) -> tuple[str, Expr] | None:
    """The combiner and operand, if `value` is `combiner(own, operand)` in some grouping."""
    if not isinstance(value, Call) or (value.op not in COMBINERS and value.op != "sub"):
        return None
    first, second = value.args
    op = "add" if value.op == "sub" else value.op
    if value.op == "sub":
        second = call("neg", second)
    if own in (first, second):
        return op, second if first == own else first
    inner = combined_operand(first, own)
    return (op, call(op, inner[1], second)) if inner and inner[0] == op else None


@per_node
def _kinds(block: Block) -> tuple[IteratorKind, ...]:
    used = frozenset().union(*(index.variables for index in block.indices))
    # An iterator is spatial when it decides the element written, and each read of that buffer
    # stays at the same value of it.
    own = [load for load in block.loads if load.buffer == block.buffer]
    shared = [
        index
        for axis, index in enumerate(block.indices)
        if all(load.indices[axis] == index for load in own)
    ]
    spatial = determined(shared, facts=block.domain)

    def kind(iterator: Var) -> IteratorKind:
        if block.accumulation and iterator in block.reduced:
            return IteratorKind.REDUCE
        if iterator in spatial or (iterator.extent == 1 and iterator not in block.reduced):
            return IteratorKind.SPATIAL
        if block.accumulation and block.init is None and iterator not in used:
            return IteratorKind.REDUCE
        return IteratorKind.SEQUENTIAL

    return tuple(kind(iterator) for iterator in block.iterators)


@node
class Loop(Node):
    """A loop with constant bounds. Bounds that vary are guards on the blocks inside."""

    var: Var
    body: tuple[Statement, ...]
    kind: LoopKind = LoopKind.SERIAL
    #: For `LoopKind.THREAD`, the axis, such as "threadIdx.x".
    thread: str = ""
    annotations: Annotations = ()
    id: int = field(default_factory=new_id, compare=False, repr=False)
    #: None if no source line stands for it, as for most that a step makes.
    source: SourceLine | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def extent(self) -> int:
        return self.var.extent

    @property
    def is_concurrent(self) -> bool:
        return self.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED)


Statement: TypeAlias = Loop | Block


@untraced
def _call_untraced(*given: Any) -> Any:
    return services.provided("call")(*given)


class Printable:
    """What kernels and modules share: they print as source text, and run when called."""

    __slots__ = ()

    def script(self) -> str:
        """Source text that `wb.parse` reads back to an equal value."""
        return services.provided("script")(self)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self.script()

    @property
    def sizes(self) -> tuple[str, ...]:
        """The names of the open sizes."""
        return services.provided("sizes")(self)  # type: ignore[no-any-return]

    def __call__(self, *arrays: Any, **named: Any) -> Any:
        """Run with the best stored schedule, else the default one."""
        # Spelled out, since `untraced` adds much to a tiny call.
        run = _call_untraced if TRACER in modules else services.provided("call")
        return run(self, arrays, named)

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return services.provided("display")(self)


@node
class Kernel(Node, Printable):
    """A function over buffers. Every buffer that is not a parameter is a temporary."""

    name: str
    params: tuple[Buffer, ...]
    body: tuple[Statement, ...]
    annotations: Annotations = ()
    #: Conditions on the open sizes, which a call checks.
    requires: tuple[Expr, ...] = ()
    #: For a function that has no body until its sizes are fixed: its source, and why.
    unread: tuple[str, str] | None = None
    #: The source that it was read from: its own function first, then those that it inlines.
    listings: tuple[Listing, ...] = field(default=(), compare=False)
    #: If it was read for a call: the open sizes and scalars of that. They stand in for `sizes=`.
    example: tuple[tuple[str, Any], ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return self.script()

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_origin, (origin_of(self), *Node.__reduce__(self)[1])

    @property
    def blocks(self) -> tuple[Block, ...]:
        return _blocks(self)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The parameters, then the temporaries."""
        return _buffers(self)

    @property
    def temporaries(self) -> tuple[Buffer, ...]:
        return self.buffers[len(self.params) :]

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        """The parameters that are written."""
        written = {block.buffer for block in self.blocks}
        return tuple(param for param in self.params if param in written)

    def specialize(self, /, **sizes: int) -> Kernel:
        """The kernel with some or all of its open sizes fixed."""
        return services.provided("specialize")(self, sizes)  # type: ignore[no-any-return]


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every loop and block, in textual order."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def blocks_in(body: Iterable[Statement]) -> list[Block]:
    return [each for each in statements(body) if isinstance(each, Block)]


@per_node
def _blocks(kernel: Kernel) -> tuple[Block, ...]:
    return tuple(itertools.chain.from_iterable(map(_blocks_of, kernel.body)))


@per_node
def _blocks_of(statement: Statement) -> list[Block]:
    return blocks_in([statement])


@per_node
def _buffers(kernel: Kernel) -> tuple[Buffer, ...]:
    used = (each for block in kernel.blocks for each in (*block.reads, block.buffer))
    return tuple(dict.fromkeys([*kernel.params, *used]))


class Origin(NamedTuple):
    """How to read a kernel again with sizes fixed, which can fold more than its IR shows."""

    sizes: tuple[str, ...]
    read: Callable[[Mapping[str, int]], Kernel]


@per_node
def origin_of(kernel: Kernel) -> Origin | None:
    """The parser tells this of the very kernel that it makes, so no step's result has one."""
    return None


def _with_origin(origin: Origin | None, *fields: Any) -> Kernel:
    kernel = Kernel(*fields)
    remember(kernel, origin_of, origin)
    return kernel


def renamed(kernel: Kernel, name: str) -> Kernel:
    if kernel.name == name:
        return kernel
    other = replace(kernel, name=name)
    remember(other, origin_of, origin_of(kernel))
    return other


class Module(Printable):
    """Named kernels. `module["a"]` is one; iterating gives the names."""

    __slots__ = ("_kernels",)

    def __init__(self, kernels: Mapping[str, Kernel | Module]) -> None:
        if not isinstance(kernels, Mapping) or not kernels:
            raise ArgumentError('A module needs named kernels, as in Module({"a": kernel}).')
        self._kernels: dict[str, Kernel] = {}
        for name, given in kernels.items():
            if not isinstance(name, str) or not name:
                raise ArgumentError(f"A kernel's name must be a non-empty string, not {name!r}.")
            self._kernels[name] = renamed(
                given if isinstance(given, Kernel) else as_kernel(given), name
            )

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise ArgumentError(f"No kernel is called {name!r}. There are: {', '.join(self)}.")
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __contains__(self, name: object) -> bool:
        return name in self._kernels

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Kernel):
            return self.kernels == (other,)
        return isinstance(other, Module) and self._kernels == other._kernels

    def __hash__(self) -> int:
        return hash(self.kernels[0] if len(self) == 1 else frozenset(self.kernels))

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._kernels,)

    def __repr__(self) -> str:
        return self.script()

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(self._kernels.values())

    def items(self) -> Iterable[tuple[str, Kernel]]:
        return self._kernels.items()

    def specialize(self, /, **sizes: int) -> Module:
        """The module with some or all of its open sizes fixed."""
        return services.provided("specialize")(self, sizes)  # type: ignore[no-any-return]

    def with_kernel(self, kernel: Kernel) -> Module:
        """The module with `kernel` in place of the one that has its name."""
        return Module({**self._kernels, kernel.name: kernel})


class Untyped:
    """A function that is a kernel only once a call has given it types."""

    __name__: str


def as_module(value: object) -> Module:
    """A kernel, a module, or the current state of a schedule, as a module."""
    if isinstance(value, Kernel | Module):
        whole = value if isinstance(value, Module) else Module({value.name: value})
        for kernel in whole.kernels:
            as_kernel(kernel)
        return whole
    if isinstance(module := getattr(value, "mod", None), Module):
        return module
    hint = " Decorate the function with @wb.kernel." if callable(value) else ""
    if isinstance(value, str):
        hint = " Read text with wb.parse first."
    if isinstance(value, Untyped):
        raise ArgumentError(
            f"{value.__name__} takes its types from each call. For the kernel of one call, write "
            f"{value.__name__}.for_arguments(...) with that call's arguments."
        )
    raise ArgumentError(f"Expected a kernel or a module, not {type(value).__name__}.{hint}")


def as_kernel(value: object) -> Kernel:
    """A kernel, or the only kernel of a module or schedule."""
    if isinstance(value, Kernel) and value.unread:
        example = ", ".join(f"{name}=64" for name in value.sizes)
        raise ArgumentError(
            f"{value.name} needs fixed sizes, as in {value.name}.specialize({example}). "
            f"While they are open, {value.unread[1]}."
        )
    if isinstance(value, Kernel):
        return value
    module = as_module(value)
    if len(module) > 1:
        raise ArgumentError(
            f"Expected one kernel, but the module has {', '.join(module)}. "
            f"Choose one, as in module[{next(iter(module))!r}]."
        )
    return module.kernels[0]
