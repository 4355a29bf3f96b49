"""Which names of a function are read again before they are next assigned."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from functools import lru_cache

Names = frozenset[str]


def _names(nodes: Iterable[ast.AST], context: type) -> Names:
    found = (each for top in nodes for each in ast.walk(top) if isinstance(each, ast.Name))
    return frozenset(each.id for each in found if isinstance(each.ctx, context))


def assigned(nodes: Iterable[ast.AST]) -> Names:
    return _names(nodes, ast.Store)


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        #: What is live after each statement, and for a loop also between its iterations.
        self.after: dict[ast.stmt, Names] = {}
        self.between: dict[ast.stmt, Names] = {}
        self._block(body, frozenset(), {})

    def _block(self, body: Sequence[ast.stmt], live: Names, jumps: dict[type, Names]) -> Names:
        for node in reversed(body):
            self.after[node] = live
            live = self._before(node, live, jumps)
        return live

    def _before(self, node: ast.stmt, live: Names, jumps: dict[type, Names]) -> Names:
        match node:
            case ast.If():
                arms = (self._block(arm, live, jumps) for arm in (node.body, node.orelse))
                return _names([node.test], ast.Load).union(*arms)
            case ast.For() | ast.While():
                test = _names([node.test], ast.Load) if isinstance(node, ast.While) else frozenset()
                own = assigned([node.target]) if isinstance(node, ast.For) else frozenset()
                head = self.between.get(node, frozenset()) | live | test
                while True:
                    inside = self._block(node.body, head, {ast.Break: live, ast.Continue: head})
                    if inside - own <= head:
                        break
                    head |= inside - own
                self.between[node] = head
                return head | _names([node.iter] if isinstance(node, ast.For) else [], ast.Load)
            case ast.Break() | ast.Continue():
                return jumps.get(type(node), live)
            case ast.Return() | ast.Raise():
                return _names([node], ast.Load)
            case ast.AugAssign():
                return live | _names([node], ast.Load) | assigned([node])
        return live - assigned([node]) | _names([node], ast.Load)


@lru_cache(maxsize=1 << 8)
def liveness(function: ast.FunctionDef) -> Liveness:
    return Liveness(function.body)
