"""Reading variables back out of indices: which of them an element decides, and their values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from math import gcd

from workbench.ir.guards import Guards, greatest, least
from workbench.ir.index import Atom, Index, Mod, Var


def _digit_split(form: Index, facts: Guards) -> tuple[Index, Index, int, int] | None:
    """Write `form` as `coarse * radix + fine`, where `fine - low` stays in `range(radix)`."""
    for cut in range(1, len(form.terms)):
        radix = gcd(*(factor for _, factor in form.terms[:cut]))
        fine = Index(form.terms[cut:])
        low, high = fine.low, fine.high
        if high - low >= radix and facts:
            low, high = least(fine, facts), greatest(fine, facts)
        if high - low < radix:
            coarse = Index(tuple((atom, factor // radix) for atom, factor in form.terms[:cut]))
            return coarse, fine, radix, low
    return None


def determined(
    forms: Iterable[Index], given: Iterable[Var] = (), facts: Guards = ()
) -> frozenset[Var]:
    """Variables that must agree at two points where `forms` and `given` agree.

    Sound but not complete. `facts` are guards that hold at both points.
    """
    return _determined(tuple(forms), frozenset(given), facts)


@lru_cache(maxsize=1 << 13)
def _determined(forms: tuple[Index, ...], given: frozenset[Var], facts: Guards) -> frozenset[Var]:
    pending = [form for form in forms if form.is_affine]
    variables = set(given) | {v for form in forms for v in form.variables if v.extent == 1}
    atoms: set[Atom] = set()
    remainders: list[Mod] = []

    def unknown(atom: Atom) -> bool:
        return atom not in atoms and not atom.variables <= variables

    progress = True
    while progress:
        progress = False
        current, pending = pending, []
        for whole in current:
            form = whole.partition(unknown)[0]
            if len(form.terms) == 1:
                atom = form.terms[0][0]
                atoms.add(atom)
                if isinstance(atom, Var):
                    variables.add(atom)
                elif isinstance(atom, Mod):
                    remainders.append(atom)
                progress = True
            elif digits := _digit_split(form, facts):
                pending += digits[:2]
                progress = True
            elif form.terms:
                pending.append(form)
        for atom in list(remainders):
            quotient = (atom.inner // atom.divisor).partition(unknown)[0]
            if not quotient.terms or quotient in pending:
                remainders.remove(atom)
                pending.append(atom.inner)
                progress = True
    return frozenset(variables)


def invert(
    forms: Sequence[Index], values: Sequence[Index], unknowns: Collection[Var], facts: Guards = ()
) -> dict[Var, Index]:
    """Solve `forms == values` for as many of `unknowns` as can be read off.

    The answer is a candidate: it is right wherever a solution exists, so the caller checks, or
    guards, that it lies in range and gives `values` back. `values` may use the same variables
    as `forms`; they are never confused.
    """
    known: dict[Atom, Index] = {}
    wanted = frozenset(unknowns)

    def value_of(atom: Atom) -> Index | None:
        if atom in known:
            return known[atom]
        needed = atom.variables & wanted
        if all(variable in known for variable in needed):
            return Index.of(atom).substitute({variable: known[variable] for variable in needed})
        return None

    def separate(form: Index) -> tuple[Index, Index]:
        """The part of `form` that is still open, and the value of the rest."""
        found = {atom: value_of(atom) for atom, _ in form.terms}
        open_part = form.partition(lambda atom: found[atom] is None)[0]
        settled = ((value, c) for atom, c in form.terms if (value := found[atom]) is not None)
        return open_part, Index.sum(settled, form.constant)

    pending = [pair for pair in zip(forms, values, strict=True) if pair[0].is_affine]
    remainders: list[Mod] = []
    progress = True
    while progress:
        progress = False
        current, pending = pending, []
        for whole, total in current:
            form, settled = separate(whole)
            value = total - settled
            if len(form.terms) == 1:
                atom, factor = form.terms[0]
                known[atom] = value // factor
                if isinstance(atom, Mod):
                    remainders.append(atom)
                progress = True
            elif digits := _digit_split(form, facts):
                coarse, fine, radix, low = digits
                pending += [(coarse, (value - low) // radix), (fine, (value - low) % radix + low)]
                progress = True
            elif form.terms:
                pending.append((form, value))
        for atom in list(remainders):
            open_part, quotient = separate(atom.inner // atom.divisor)
            rest = dict(pending).get(open_part) if open_part.terms else Index()
            if rest is not None:
                remainders.remove(atom)
                pending.append((atom.inner, (quotient + rest) * atom.divisor + known[atom]))
                progress = True
    return {variable: known[variable] for variable in unknowns if variable in known}
