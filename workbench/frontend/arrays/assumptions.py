"""What a reading takes for granted about the open sizes.

Whether a slice is cut short, or two lengths agree, depends on the sizes. Such a question is
answered for the call at hand, and the answer becomes a requirement of the kernel. The kernel then
serves every call that meets its requirements, and any other call has the function read again.
"""

from __future__ import annotations

from collections.abc import Sequence

from workbench.builder.lengths import Length
from workbench.ir.expr import (
    TRUE,
    Const,
    Expr,
    all_of,
    call,
    holds,
    index_value,
    loads,
    split_condition,
)
from workbench.ir.guards import NEVER, Guards, essential, proves, tidy
from workbench.ir.index import LONG, Index, Size
from workbench.ir.projection import project
from workbench.ir.scalars import TypingError
from workbench.ir.sizes import expression_with_sizes, size_atoms, with_sizes


def is_of_sizes(value: Expr) -> bool:
    """Whether the sizes alone decide a value."""
    return not value.variables and not loads(value)


def _on_sizes(guards: Sequence[Index]) -> Guards:
    return project(guards, lambda atom: is_of_sizes(index_value(Index.of(atom))))


class Assumptions:
    """`solved` has the sizes that follow from others. It is kept from one reading to the next."""

    def __init__(self, solved: dict[str, Index]) -> None:
        self.has_call = self.may_guess = False
        #: The sizes of the call, if there is one. Those to keep longest come first.
        self.values: dict[str, Index] = {}
        self.solved = solved
        self.guards: Guards = ()
        self._others: list[Expr] = []
        self.is_settled = True

    @property
    def requirements(self) -> list[Expr]:
        return [*map(holds, essential(self.guards)), *dict.fromkeys(self._others)]

    def here(self, length: Length) -> int | None:
        """Its value in the call, if the sizes decide that."""
        found = with_sizes(Index.of(length), self.values)
        return None if found.terms else found.constant

    def solved_in(self, index: Index) -> Index:
        return with_sizes(index, self.solved) if self.solved else index

    def assume(self, guard: Index) -> None:
        if not proves(self.guards, guard):
            self.guards = tidy([*self.guards, guard])

    def always(self, guard: Index, facts: Guards) -> bool:
        """Whether `guard` holds wherever `facts` do, in this call and in those that are like it."""
        if proves(facts, guard) or proves((*facts, *self.guards), guard):
            return True
        if loads(index_value(guard)):
            return False
        failing = _on_sizes([*facts, -guard - 1])
        # With no atom kept, it is also seen how a quotient hangs on what was divided.
        is_never = project([*failing, *self.guards], lambda _: False) == NEVER
        if is_never or any(proves(self.guards, -each - 1) for each in failing):
            return True
        absent = [x for x in failing if abs(x.constant) < LONG and (self.here(x) or 0) < 0]
        # That some loop is empty would answer every question, and serve no other call.
        given = _on_sizes(facts) if absent else ()
        absent = [each for each in absent if not proves(given, each)]
        if absent:
            self.assume(-max(absent, key=lambda each: len(each.terms)) - 1)
        return bool(absent)

    def decided(self, condition: Expr) -> Expr:
        """A condition on the sizes as a constant. Any other stays as it is."""
        if isinstance(condition, Const) or not is_of_sizes(condition):
            return condition
        answer = expression_with_sizes(condition, self.values)
        if not isinstance(answer, Const):
            return condition
        guards, rest = split_condition(condition if answer == TRUE else call("not", condition))
        for guard in guards:
            if -guard in guards:
                self.equate(guard, 0)
            else:
                self.assume(guard)
        self._others += [rest] if rest != TRUE else []
        return answer

    def equate(self, first: Length, second: Length) -> bool:
        """Take two lengths over the sizes to be equal, unless they differ in the call."""
        gap = self.solved_in(Index.of(first) - second)
        if gap.low > 0 or gap.high < 0 or self.here(gap):
            return False
        inner = {x for atom, _ in gap.terms for x in size_atoms(Index.of(atom)) if x != atom}
        lone = {
            atom.name: (atom, factor)
            for atom, factor in gap.terms
            if isinstance(atom, Size) and not atom.parts and atom not in inner
            if not any(other % factor for _, other in gap.terms) and not gap.constant % factor
        }
        if name := next((x for x in reversed(self.values) if x in lone), None):
            size, factor = lone[name]
            value = {name: Index.of(size) - gap // factor}
            self.solved |= {x: with_sizes(it, value) for x, it in self.solved.items()} | value
            self.is_settled = False
        elif gap.terms:
            self._others.append(all_of([holds(gap), holds(-gap)]))
        return True

    def guess(self, gap: Index) -> None:
        """Take two lengths that the function compares to be one, if they are so in the call.

        That gives the loops which the author had in mind, as for a square matrix.
        """
        if self.may_guess and len(gap.terms) > 1:
            for each in (gap, gap - gap.constant):
                if self.here(each) == 0 and all(abs(factor) == 1 for _, factor in gap.terms):
                    self.equate(each, 0)
                    return

    def fixed(self, index: Index, what: str) -> Index:
        """An index with numbers for its sizes. A call with other ones is compiled anew."""
        sizes = [size for size in size_atoms(index) if not size.parts]
        if sizes and not self.has_call:
            raise TypingError(f"{what} must be a constant")
        for size in sizes:
            self.equate(Index.of(size), self.values[size.name])
        return with_sizes(index, self.values)
