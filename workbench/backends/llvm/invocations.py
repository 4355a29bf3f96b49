"""An intrinsic's own code as an LLVM function, and the calls of it.

Each tile that it reads is one value: a vector of its elements, row by row. So is its result.
"""

from __future__ import annotations

import re

from workbench.analysis.intrinsics import Code, Intrinsic
from workbench.backends.llvm.builder import LlvmValue
from workbench.backends.llvm.values import ValueEmitter, stored_type
from workbench.ir.expr import Buffer
from workbench.ir.index import ZERO
from workbench.lower.nodes import Invocation

_DECLARATION = re.compile(r"^[ \t]*(declare [^@\n]*@[\w.$]+\(.*)$", re.MULTILINE)


def _whole(param: Buffer) -> LlvmValue:
    name = param.name if param.name.isascii() else f'"{param.name}"'
    return LlvmValue(f"%{name}", stored_type(param.dtype), param.size)


def _symbol(intrinsic: Intrinsic) -> str:
    return f"intrinsic.{intrinsic.name}"


def signature(intrinsic: Intrinsic) -> str:
    params = ", ".join(str(_whole(param)) for param in intrinsic.inputs)
    return f"{_whole(intrinsic.output).type} @{_symbol(intrinsic)}({params})"


def definition(intrinsic: Intrinsic, code: Code, declarations: set[str]) -> str:
    """The function. What its body declares joins `declarations`, unless that has the name."""
    for line in _DECLARATION.findall(code.text):
        name = line[line.index("@") : line.index("(", line.index("@")) + 1]
        if not any(name in each for each in declarations):
            declarations.add(line)
    body = _DECLARATION.sub("", code.text)
    return f"define internal {signature(intrinsic)} alwaysinline #0 {{\n{body}\n}}\n"


def emit_invocation(values: ValueEmitter, call: Invocation) -> None:
    code, intrinsic = values.code, call.intrinsic
    dense = dict(zip(intrinsic.description.params, call.operands, strict=True))
    arguments = [str(values.read_run(dense[x], ZERO, x.size)) for x in intrinsic.inputs]
    kind, result = _whole(intrinsic.output).type, dense[intrinsic.output]
    value = code.let(f"call {kind} @{_symbol(intrinsic)}({', '.join(arguments)})")
    code.do(f"store {kind} {value}, ptr {values.pointers[result]}, align {result.dtype.bytes}")
    values.loaded.pop(result, None)
