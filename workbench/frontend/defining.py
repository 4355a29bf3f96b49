"""From a function to a kernel, whose sizes may stay open."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from workbench.errors import ArgumentError, ParseError
from workbench.frontend.calls import KernelParser
from workbench.frontend.captures import Definition, Snapshot, outer_names
from workbench.frontend.inspection import bound_names
from workbench.frontend.libraries import PYTHON_TYPES, Imported, can_call
from workbench.frontend.sizes import open_names
from workbench.frontend.standalone import StandaloneText
from workbench.frontend.statements import read_function
from workbench.frontend.variables import Findings
from workbench.ir.node import remember
from workbench.ir.program import Kernel, Origin, origin_of

#: A fault that shows in the same words at both of these sizes is taken to show at all.
_TRIAL_SIZES = 2, 48
_FOREIGN = [Imported("numpy", "ndarray"), *(Imported("builtins", x) for x in ("tuple", "str"))]


def has_types(definition: Definition) -> bool:
    """Whether a function needs no call to be read: it has our types, and no defaults."""
    parser, given = KernelParser(definition, {}, Findings()), definition.node.args
    notes = [each.annotation for each in (*given.posonlyargs, *given.args)]

    def is_ours(note: ast.expr | None) -> bool:
        if note is None or isinstance(note, ast.Subscript) and parser.dtype(note.value):
            return note is not None
        found = [
            parser.outside(x) for x in ast.walk(note) if isinstance(x, ast.Constant | ast.Name)
        ]
        return not any(isinstance(x, Snapshot) or x in _FOREIGN for x in found)

    is_ambiguous = all(x is not None and parser.library_name(x) in PYTHON_TYPES for x in notes)
    return all(map(is_ours, notes)) and not (
        given.defaults or given.kwonlyargs or (is_ambiguous and _uses_arrays(definition))
    )


def _uses_arrays(definition: Definition) -> bool:
    """Whether a function has a slice, `@` or a result, or calls one of numpy's for arrays."""
    parser = KernelParser(definition, defaultdict(_TRIAL_SIZES[1].__index__), Findings())
    parser.own_names = bound_names(definition.node)
    for node in (each for top in definition.node.body for each in ast.walk(top)):
        if (
            isinstance(node, ast.Return)
            and node.value
            and getattr(node.value, "value", 0) is not None
        ):
            return True
        if isinstance(node, ast.Slice | ast.MatMult):
            return True
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Name):
            owner = getattr(node.func, "value", node.func)
            if not isinstance(owner, ast.Name):
                continue
            if owner is not node.func and owner.id in parser.own_names:
                return True  # A method of an array.
            found = parser.outside(node.func)
            if isinstance(found, Imported) and found.library == "numpy" and found.name != "ndindex":
                if not can_call(found) and not parser.dtype(node.func):
                    return True
    return False


def _dialect(definition: Definition) -> tuple[type[KernelParser], type[Findings]]:
    if not _uses_arrays(definition):
        return KernelParser, Findings
    from workbench.frontend.arrays.reading import CallFindings, FunctionReader

    return FunctionReader, CallFindings


def define(definition: Definition, known: Mapping[str, int] | None = None) -> Kernel:
    """Read a function, with the `known` sizes fixed. Only a first reading gives warnings."""
    given, (dialect, new_findings) = known or {}, _dialect(definition)
    findings = new_findings()
    named = (definition.captured.get(name) for name in outer_names(definition.node))
    findings.sizes = {x: None for value in named for x in open_names(value) if x not in given}
    try:
        kernel, notes = read_function(definition, dialect, given, findings)
    except ParseError as error:
        if not findings.sizes:
            raise
        kernel, notes = _unread(definition, given, findings, error), []
    for note in {each.line: each for each in notes}.values() if known is None else ():
        note.warn()
    if findings.sizes:
        origin: Origin | None = Origin((*findings.sizes,), partial(_again, definition, given))
        remember(kernel, origin_of, origin)
    return kernel


def _again(definition: Definition, known: Mapping[str, int], more: Mapping[str, int]) -> Kernel:
    return define(definition, {**known, **more})


def _unread(
    definition: Definition, known: Mapping[str, int], findings: Findings, obstacle: ParseError
) -> Kernel:
    """A function that needs numbers for its sizes, as `unrolled(N)` does."""
    errors, (dialect, new_findings) = [], _dialect(definition)
    for trial in _TRIAL_SIZES:
        try:
            read_function(definition, dialect, defaultdict(trial.__index__, known), new_findings())
        except ParseError as error:
            errors.append(error)
        except ArgumentError:
            continue
    if len(errors) == len(_TRIAL_SIZES) and len({each.reason for each in errors}) == 1:
        raise obstacle if obstacle.line == errors[0].line else errors[0]
    # Writing it out reads, and so captures, what any branch names, whichever sizes take it.
    text = StandaloneText(definition, known)
    findings.sizes |= dict.fromkeys(text.sizes)
    header = KernelParser(definition, known, findings).signature(definition.node)
    source = "\n\n".join([text.declaration([*findings.sizes]), *text.functions]) + "\n"
    return replace(header, unread=(source, obstacle.reason))
