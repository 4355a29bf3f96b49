"""Line numbers in generated code, by which its assembly says where each instruction comes from.

They are debug metadata, which LLVM carries along and makes no decision by.
"""

from __future__ import annotations

from collections.abc import Callable

from workbench.lower.nodes import Instruction

#: Metadata is numbered, and a loop's takes the numbers from 0 on.
_FIRST = 1 << 24
_FILE, _UNIT, _TYPE, _VERSION = (f"!{_FIRST + n}" for n in range(4))


class LineTable:
    """`line_of` numbers an instruction from 1, or gives 0 to count it with the one before."""

    def __init__(self, line_of: Callable[[Instruction], int]) -> None:
        self._line_of = line_of
        self.metadata = [
            f'{_FILE} = !DIFile(filename: "kernel", directory: "")',
            f"{_UNIT} = distinct !DICompileUnit(language: DW_LANG_C, file: {_FILE}, "
            "isOptimized: true, emissionKind: DebugDirectivesOnly)",
            f"{_TYPE} = !DISubroutineType(types: !{{}})",
            f'{_VERSION} = !{{i32 2, !"Debug Info Version", i32 3}}',
            f"!llvm.dbg.cu = !{{{_UNIT}}}",
            f"!llvm.module.flags = !{{{_VERSION}}}",
        ]

    def new_scope(self, function: str) -> str:
        scope = f"!{_FIRST + len(self.metadata)}"
        self.metadata.append(
            f'{scope} = distinct !DISubprogram(name: "{function}", file: {_FILE}, '
            f"type: {_TYPE}, spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: {_UNIT})"
        )
        return scope

    def location(self, instruction: Instruction, scope: str) -> str:
        """What to write after the LLVM instructions that are made from one of ours."""
        line = self._line_of(instruction)
        return f", !dbg !DILocation(line: {line}, scope: {scope})" if line else ""
