"""A whole function: its parameters from a call, its results, and all that it is refused for."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from workbench.analysis.bounds import overruns
from workbench.analysis.dependences import carried_conflict
from workbench.analysis.fitting import fitted, with_requirements
from workbench.analysis.unwritten import harmful_read
from workbench.analysis.verify import verify_input
from workbench.builder.nests import shaped
from workbench.errors import ArgumentError, ParseError
from workbench.frontend import declarations, results
from workbench.frontend.arrays import refusals
from workbench.frontend.arrays.liveness import assigned
from workbench.frontend.arrays.loops import ArrayLoops
from workbench.frontend.arrays.shapes import number_of
from workbench.frontend.arrays.storage import ArrayFindings
from workbench.frontend.arrays.table import FUNCTIONS
from workbench.frontend.arrays.values import Array, Layout, Memory
from workbench.frontend.calls import steps_of
from workbench.frontend.captures import NONE, Definition, Unusable, items_of
from workbench.frontend.expressions import RESERVED, Variable
from workbench.frontend.inspection import bound_names
from workbench.frontend.scalar_arguments import as_size
from workbench.frontend.statements import folded
from workbench.frontend.variables import stored_names
from workbench.ir import scalars
from workbench.ir.dtypes import DType, boolean, f64, find_dtype, i64
from workbench.ir.expr import Buffer, Load, all_of, holds, split_condition
from workbench.ir.guards import essential, tidy
from workbench.ir.index import MAX_SIZE, Index, Size
from workbench.ir.program import Block, Kernel, Loop, Statement
from workbench.ir.scalars import Scalar, TypingError
from workbench.ir.sizes import size_atoms, sizes_in
from workbench.ir.tree import FreshNames, annotated, find_site, map_blocks

_SPOILED = Unusable("comes from a line that was refused")


@dataclass
class CallFindings(ArrayFindings):
    #: The arguments of the call that the function is read for, by name. None if it has types.
    arguments: Mapping[str, Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Whether no other call with these types has been read.
    is_first: bool = True
    #: For each size that the call has: its argument, and the axis, or None if it is that number.
    sources: dict[str, tuple[str, int | None]] = field(default_factory=dict)


class FunctionReader(ArrayLoops):
    findings: CallFindings

    def __init__(self, definition: Definition, *arguments: Any) -> None:
        super().__init__(definition, *arguments)
        self.can_return = True
        self.params: list[Buffer] = []
        #: The values that the call gives to the sizes and the other numbers.
        self.example: dict[str, Any] = {}
        self._axes: dict[str, list[Size]] = {}
        self.refused: dict[tuple[int, str], ParseError] = {}

    @property
    def is_settled(self) -> bool:
        return self._is_settled and self.assumed.is_settled

    @is_settled.setter
    def is_settled(self, value: bool) -> None:
        self._is_settled = value

    def plain_arguments(self, node: ast.FunctionDef) -> list[ast.arg]:
        return [] if self.findings.arguments is not None else super().plain_arguments(node)

    def kernel(self, node: ast.FunctionDef) -> Kernel:
        header = self.signature(node)
        self.params += header.params
        if self.findings.arguments is not None:
            self.receive_call(node, self.findings.arguments)
        for name, it in list(self.names.items()):
            self.names[name] = self.whole_array(it, True) if isinstance(it, Variable) else it
        self.own_names = bound_names(node)
        self.taken |= {
            x
            for each in ast.walk(node)
            if isinstance(each, ast.For)
            for x in stored_names([each.target])
        }
        self.scope = self.current = node.body
        try:
            value = self.returned(steps_of(node.body))
            with self.reading(self.place):
                spec = self.published(value, {})
        except ParseError as error:
            self.refuse(error, node.body)
        if self.refused:
            raise ParseError.of_several(sorted(self.refused.values(), key=lambda x: x.line))
        made = {param.name for param in self.params}
        notes = header.annotations
        if spec != (results.NOTHING,):
            notes = annotated(notes, results.RETURNS, spec)
        defaults = [(x, it) for x, it in self.findings.defaults.items() if x in made]
        if defaults := [(x, it) for x, it in defaults if type(it) in (bool, int, float)]:
            notes = annotated(notes, results.DEFAULTS, tuple(defaults))
        for guard in essential(self.assumed.guards):
            self.assumed.guess(guard)
        self.requires += self.assumed.requirements
        # With these in every block, the analyses see that all run at the same sizes.
        between = [guard for guard in essential(self.assumed.guards) if len(guard.terms) > 1]
        body = map_blocks(
            folded(self.before), lambda x: replace(x, domain=tidy([*x.domain, *between]))
        )
        header = replace(header, params=tuple(self.params), annotations=notes)
        return replace(self.completed(header, [*body]), example=tuple(self.example.items()))

    def receive_call(self, node: ast.FunctionDef, given: Mapping[str, Any]) -> None:
        """Give each parameter the type of its argument, and open sizes."""
        leaves = dict(leaves_of(given))
        if len(leaves) < len([*leaves_of(given)]):
            raise self.error(node, "an argument has the name of another's item; rename it")
        self.taken |= leaves.keys()
        names = FreshNames({*self.taken, *bound_names(node)})
        numbers = {x: int(it) for x, it in leaves.items() if _is_size(it)}
        sizes = {x: it for x, it in numbers.items() if x not in self.findings.values}
        sources: dict[str, tuple[str, int | None]] = {name: (name, None) for name in sizes}
        declared = self.declared_types(node, given, sizes)
        for name, value in leaves.items():
            if isinstance(value, np.ndarray):
                dims = getattr(declared.get(name), "lengths", ())
                self._axes[name] = [Size(names.take(f"{name}_{n}")) for n in range(value.ndim)]
                for axis, size in enumerate(self._axes[name]):
                    sizes[size.name], sources[size.name] = value.shape[axis], (name, axis)
                    if (
                        dims[axis:]
                        and (own := [*size_atoms(dims[axis])])
                        and dims[axis] == Index.of(own[0])
                    ):
                        sources.setdefault(own[0].name, (name, axis))
        self.assumed.values = {name: Index.of(value) for name, value in sizes.items()}
        self.assumed.may_guess = self.findings.is_first
        self.assumed.has_call, self.findings.sources = True, sources
        self.taken |= sizes.keys()
        self.example |= {x: it for x, it in sizes.items() if x not in self.findings.solved}
        for name, value in given.items():
            self.names[name] = self.parameter(name, value, declared.get(name))

    def declared_types(
        self, node: ast.FunctionDef, given: Mapping[str, Any], sizes: dict[str, int]
    ) -> dict[str, Any]:
        """What the annotations say. The sizes that they name are added to `sizes`."""
        found: dict[str, Any] = {}
        arguments = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        for argument in arguments:
            name, note, value = argument.arg, argument.annotation, given[argument.arg]
            if isinstance(note, ast.Subscript) and self.dtype(note.value):
                found[name] = buffer = declarations.buffer_type(self, name, note)
                for dim, length in zip(buffer.lengths, np.shape(value), strict=False):
                    if len(dim.terms) == 1 and isinstance(size := dim.terms[0][0], Size):
                        value_here = max((length - dim.constant) // dim.terms[0][1], 0)
                        sizes.setdefault(size.name, value_here)
            elif note is not None and value is not None:
                found[name] = declarations.scalar_type(self, note)
                if self.dotted(note) == "numpy.ndarray" and not isinstance(value, np.ndarray):
                    raise self.misfit(name, "an array", value)
        return found

    def misfit(self, name: str, wanted: str, value: Any) -> ArgumentError:
        got = (
            f"{value.dtype}{[*value.shape]}"
            if isinstance(value, np.ndarray)
            else type(value).__name__
        )
        return ArgumentError(
            f"Argument {name} of {self.function.name} must be {wanted}, not {got}."
        )

    def parameter(self, name: str, value: Any, declared: Any) -> Any:
        if name in RESERVED:
            raise self.error(
                self.function, f"{name} names a number; give this argument another name"
            )
        if isinstance(declared, Buffer):
            shown = (
                f"{declared.dtype.numpy_name}{self.shown(declared.lengths)}".replace("(", "[")
                .replace(")", "]")
                .replace(",]", "]")
            )
            fits = isinstance(value, np.ndarray) and (value.dtype, value.ndim) == (
                declared.dtype.numpy,
                len(declared.shape),
            )
            if not fits or not all(
                map(self.assumed.equate, map(Index.of, self._axes[name]), declared.lengths)
            ):
                raise self.misfit(name, shown, value)
        elif declared:
            is_number = isinstance(value, int | float | np.number | np.bool_)
            if not is_number or (
                isinstance(value, float | np.floating) and not declared[0].is_float
            ):
                raise self.misfit(
                    name, "a number" if declared[0].is_float else "a whole number", value
                )
        if type(value) is tuple:
            return tuple(self.parameter(f"{name}_{n}", x, None) for n, x in enumerate(value))
        if isinstance(value, np.ndarray):
            dtype = self.type_of(name, value)
            lengths = [self.assumed.solved_in(Index.of(size)) for size in self._axes[name]]
            self.params.append(shaped(name, lengths, dtype))
            self.buffer_names.add(name)
            x = self.whole_array(Variable(self.params[-1]), True)
            return x if value.flags.c_contiguous else replace(x, layout=Layout.UNKNOWN)
        if isinstance(value, bool | int | float | np.number | np.bool_):
            return self.number_argument(name, value, declared)
        return NONE if value is None else value

    def type_of(self, name: str, value: Any) -> DType:
        if (dtype := find_dtype(value.dtype)) is None or not value.dtype.isnative:
            reason = f"{name} has the dtype {value.dtype}, which is not supported; convert it"
            reason = (
                f"{name} is complex, and {refusals.COMPLEX}" if value.dtype.kind == "c" else reason
            )
            self.refuse(self.error(self.function, reason), self.function.body)
        return dtype or f64

    def number_argument(self, name: str, value: Any, declared: Any) -> Scalar:
        weak = not isinstance(value, np.generic)
        dtype = (
            {bool: boolean, int: i64}.get(type(value), f64) if weak else self.type_of(name, value)
        )
        # As in Python, `x: float` lets an integer stay one.
        dtype, weak = declared if declared and not declared[1] else (dtype, weak)
        param = Buffer(name, (), dtype, is_scalar=True)
        self.params.append(param)
        self.buffer_names.add(name)
        self.example[name] = (
            value if weak else value.item() if isinstance(value, np.generic) else value
        )
        if dtype is boolean:
            # Its value chooses the code, as it may decide shapes and types.
            return Scalar(scalars.number(bool(value)).expr, weak)
        if name not in self.assumed.values or not dtype.is_integer:
            return Scalar(Load(param, ()), weak)
        size = Index.of(as_size(param))
        known = self.assumed.solved_in(size)
        if known == size:
            self.size_arguments |= (
                {name}
                if all(as_size(param) not in size_atoms(x) for x in self.findings.solved.values())
                else set()
            )
        else:
            self.requires.append(all_of([holds(size - known), holds(known - size)]))
        found = number_of(known)
        return found if weak else Scalar(found.cast(dtype))

    def published(self, value: Any, seen: dict[Any, results.Spec]) -> results.Spec:
        """Make parameters for what the function returns, and say how they make up its value."""
        if value is NONE:
            return (results.NOTHING,)
        if isinstance(value, Unusable):
            raise TypingError(f"the result {value.reason}")
        if isinstance(value, str):
            return results.TEXT, value
        if (items := items_of(value)) is not None:
            given = self.typed(self.place, items)  # type: ignore[arg-type]
            return results.TUPLE, *(self.published(each, seen) for each in given)
        if value not in seen:
            x = self.as_array(value)
            self.check(x.doubt)
            kind = (
                results.ARRAY
                if isinstance(value, Array)
                else results.NUMBER
                if value.weak
                else results.SCALAR
            )
            is_local = isinstance(value, Scalar) and isinstance(value.expr, Load)
            buffer = value.expr.buffer if is_local else x.tensor.buffer
            if isinstance(x.owner, Memory) and x.owner.is_argument and buffer:
                return results.ARGUMENT, buffer.name
            if not all(not Index.of(n).variables and Index.of(n).is_affine for n in x.shape):
                raise TypingError(
                    "the shape of the result depends on the data; return the whole array, and "
                    "the bounds beside it"
                )
            if buffer is None or buffer in self.params or len(buffer.shape) != x.rank:
                is_own = x.name and not isinstance(x.owner, Memory | None)
                buffer = self.stored(x, x.name if is_own else "result").tensor.buffer
            assert buffer is not None
            self.params.append(buffer)
            seen[value] = kind, buffer.name
        return seen[value]

    def statement(self, node: ast.stmt) -> list[Statement]:
        saved = vars(self).copy()
        saved |= {name: saved[name].copy() for name in ("names", "inlined", "frames", "carrying")}
        try:
            return super().statement(node)
        except ParseError as error:
            if saved["inlined"] or not self.is_settled:
                raise
            vars(self).update(saved)
            self.refuse(error, [node])
            self.names |= dict.fromkeys(assigned([node]), _SPOILED)
            return []

    def refuse(self, error: ParseError, nodes: Sequence[ast.stmt]) -> None:
        """Note a reason, and those that the text of some statements gives by itself."""
        found = [*self.outsiders(nodes, set())]
        is_told = any(each.line == error.line and each.reason in error.reason for each in found)
        for each in [*found, *([] if is_told or _SPOILED.reason in error.reason else [error])]:
            self.refused.setdefault((each.line, each.reason), each)

    def outsiders(self, nodes: Sequence[ast.AST], seen: set[Definition]) -> Iterator[ParseError]:
        for node in (each for top in nodes for each in ast.walk(top)):
            reason = refusals.SYNTAX.get(type(node))
            if isinstance(node, ast.Constant) and isinstance(node.value, complex):
                reason = refusals.COMPLEX
            elif isinstance(node, ast.Call):
                reason = self.refused_call(node)
                if not reason and (function := self.helper(node)) and function not in seen:
                    with self.inside(node, function):
                        yield from list(self.outsiders(function.node.body, seen | {function}))
            elif (
                isinstance(node, ast.Attribute)
                and refusals.advice_for(self.dotted(node)) == refusals.COMPLEX
            ):
                reason = refusals.COMPLEX
            if reason:
                yield self.error(node, reason)

    def helper(self, node: ast.Call) -> Definition | None:
        try:
            return self.own_function(node)
        except ParseError:
            return None

    def refused_call(self, node: ast.Call) -> str | None:
        if isinstance(node.func, ast.Attribute) and node.func.attr in refusals.LIST_METHODS:
            return refusals.LISTS
        dotted = self.dotted(node.func)
        library, _, name = dotted.partition(".")
        name = getattr(vars(np).get(name), "__name__", name)
        is_unknown = (
            library == "numpy" and name not in (*FUNCTIONS, "ndindex") and not self.dtype(node.func)
        )
        return refusals.advice_for(dotted) or (
            refusals.unknown_function(name) if is_unknown else None
        )

    def verified(self, kernel: Kernel) -> Kernel:
        if sizes_in(kernel):
            asked = fitted(with_requirements(kernel))
            # With a call, each index has been shown to be in bounds by what was assumed.
            known = kernel.requires if self.assumed.has_call else asked.requires
            kernel = _with_all_known(replace(asked, requires=known))
        if self.unfilled and (found := harmful_read(kernel)):
            # numpy lets such elements be read. With zeros in them, steps have nothing to guess.
            if key := self.unfilled.get(found[0].access.buffer.name):
                self.must_store(key)
                return kernel
        if violation := verify_input(kernel):
            raise self.error(self.origins[violation.place.id], violation.reason)
        for site in filter(None, map(partial(find_site, kernel), self.claimed_parallel)):
            if isinstance(site.node, Loop) and (
                conflict := carried_conflict(kernel, site.node, True)
            ):
                reason = f"this prange runs in order, as in Python, since {conflict}"
                self.warnings.append(self.error(self.origins[site.node.id], reason))
        return kernel


def _with_all_known(kernel: Kernel) -> Kernel:
    """A kernel whose blocks hold its requirements, if only those keep them inside their arrays."""
    known = [guard for each in kernel.requires for guard in split_condition(each)[0]]

    def told(block: Block) -> Block:
        is_open = any(each.example is not None for each in overruns(block))
        return replace(block, domain=tidy([*block.domain, *known])) if is_open else block

    return replace(kernel, body=map_blocks(kernel.body, told))


def leaves_of(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Arguments by name, with each item of a tuple as one."""
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from leaves_of({f"{name}_{n}": each for n, each in enumerate(value)})
        else:
            yield name, value


def _is_size(value: Any) -> bool:
    return (
        isinstance(value, int | np.integer)
        and type(value) is not bool
        and abs(int(value)) <= MAX_SIZE
    )
