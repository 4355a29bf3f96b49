"""Source text as people paste it, turned into a syntax tree with errors that point back at it."""

from __future__ import annotations

import ast
import re
import warnings

from workbench.errors import ArgumentError, ParseError
from workbench.ir.origins import Listing

MAX_CHARACTERS = 4_000_000
#: The deepest syntax tree. A sum of n terms is n deep.
MAX_NESTING = 200
_WRAPPING = re.compile(
    r" *```\w* *|(%%[a-z]+|%(timeit|load_ext|autoreload|matplotlib|pip)|!pip)( .*)?"
)
_DEFINITION = re.compile(r"( +)(def|class) ")


class Source:
    """A piece of text and its tree. `first_line` is where the text starts in its file."""

    def __init__(self, text: str | bytes, filename: str = "", first_line: int = 1) -> None:
        self.filename = filename
        self.first_line = first_line
        text = self._decode(text).removeprefix("\ufeff").replace("\u00a0", " ").rstrip("\x1a")
        if len(text) > MAX_CHARACTERS:
            raise ParseError(f"the text is longer than {MAX_CHARACTERS:,} characters")
        self.lines = [
            re.sub(r"^[ \t]+", lambda blank: blank[0].expandtabs(4), line)
            for line in re.split(r"\r\n|\r|\n", text)
        ]
        # Markdown's fences and a notebook's magics come along when people copy code.
        self.lines = ["" if _WRAPPING.fullmatch(line) else line for line in self.lines]
        code = [line for line in self.lines if line.strip() and not line.lstrip().startswith("#")]
        if len(code) > 1 and re.match(" *@", code[0]) and (indented := _DEFINITION.match(code[1])):
            # A selection often starts at the first word, and so leaves out one line's indent.
            first = self.lines.index(code[0])
            self.lines[first] = code[0] = indented[1] + code[0].lstrip()
        # Text that is indented as a whole parses as the body of an `if`, which keeps its columns.
        self._shift = int(bool(code) and code[0].startswith(" "))
        self.body = self._parse("if 1:\n" * self._shift + "\n".join(self.lines) + "\n")
        if self._shift:
            assert isinstance(self.body[0], ast.If)
            self.body = [*self.body[0].body, *self.body[0].orelse, *self.body[1:]]
        self._check_nesting()

    @staticmethod
    def _decode(text: str | bytes) -> str:
        if isinstance(text, str):
            return text
        if not isinstance(text, bytes):
            raise ArgumentError(f"Expected source text, not {type(text).__name__}.")
        is_wide = text[:2] in (b"\xff\xfe", b"\xfe\xff")
        try:
            return text.decode("utf-16" if is_wide else "utf-8")
        except UnicodeDecodeError as error:
            lines = text.splitlines()
            if not is_wide and all(line.partition(b"#")[0].isascii() for line in lines):
                return text.decode("latin-1")  # The encoding matters only to comments.
            line = text[: error.start].count(b"\n") + 1
            raise ParseError("the text is not UTF-8; save it in that encoding", line) from None

    def _parse(self, text: str) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(text).body
        except SyntaxError as error:
            raise self._error_at(error.lineno or 1, error.offset or 1, error.msg) from None
        except (RecursionError, MemoryError):
            raise ParseError(
                "the text nests too deeply; name some parts as locals", filename=self.filename
            ) from None
        except ValueError as error:
            raise ParseError(str(error), filename=self.filename) from None

    def _check_nesting(self) -> None:
        pending: list[tuple[ast.AST, int]] = [(statement, 0) for statement in self.body]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_NESTING and isinstance(node, ast.expr | ast.stmt):
                reason = f"this nests more than {MAX_NESTING} deep; name some parts as locals"
                raise self.error(node, reason)
            if isinstance(node, ast.BoolOp | ast.Compare | ast.Call):
                depth += len(list(ast.iter_child_nodes(node))) - 1  # They become chains.
            pending.extend((child, depth + 1) for child in ast.iter_child_nodes(node))

    def _error_at(self, line: int, column: int, reason: str) -> ParseError:
        line = min(max(line - self._shift, 1), len(self.lines))
        text = self.lines[line - 1]
        return ParseError(reason, line + self.first_line - 1, max(column, 1), text, self.filename)

    def line_of(self, node: ast.expr | ast.stmt) -> int:
        """The line of the file on which a node starts."""
        return node.lineno - self._shift + self.first_line - 1

    def listing(self, node: ast.FunctionDef) -> Listing:
        """The lines of one of its functions."""
        first, last = node.lineno - self._shift, (node.end_lineno or node.lineno) - self._shift
        return Listing(node.name, self.line_of(node), tuple(self.lines[first - 1 : last]))

    def error(self, node: ast.AST, reason: str) -> ParseError:
        """An error that points at a node."""
        line = getattr(node, "lineno", 1 + self._shift)
        text = self.lines[min(line - self._shift, len(self.lines)) - 1]
        before = text.encode()[: getattr(node, "col_offset", 0)]
        return self._error_at(line, len(before.decode(errors="ignore")) + 1, reason)
