"""Building a kernel from what a database holds for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from workbench.errors import ArgumentError, Error
from workbench.ir.expr import loads
from workbench.ir.program import Kernel, as_kernel
from workbench.ir.sizes import size_atoms, sizes_in
from workbench.runtime import cache
from workbench.runtime.build import build_kernel
from workbench.runtime.by_size import BySize, Sizes, Variant
from workbench.runtime.executable import Executable
from workbench.runtime.sizes import sizes_of_shapes
from workbench.space.opening import sizes_to_serve
from workbench.target import Target
from workbench.tuner.database import Database, best_kernel, checked_schedule
from workbench.tuner.records import AT_SIZES, Record


def _variant_records(kernel: Kernel, target: Target, database: Database) -> Iterator[Record]:
    return (x for x in database.trials(kernel, target) if x.sketch == AT_SIZES and not x.beaten)


def stored_variants(
    kernel: Kernel, target: Target, database: Database, typical: Sizes | None = None
) -> list[Variant]:
    """The winners of searches at several sizes, else the one best schedule.

    `typical` sizes guide the default schedule.
    """
    found = []
    for record in _variant_records(kernel, target, database) if sizes_in(kernel) else ():
        with suppress(Error):
            scheduled = cache.scheduled(
                repr((record.script, record.packed_trace)),
                kernel,
                target,
                lambda: checked_schedule(record, kernel, target),  # noqa: B023
            )
            sizes = dict(zip(sizes_in(kernel), record.decisions.values(), strict=True))
            found.append(Variant({size.name: int(n) for size, n in sizes.items()}, scheduled))
    return found or [Variant({}, best_kernel(kernel, target, database, typical))]


def _is_slow_while_open(kernel: Kernel) -> bool:
    """Whether a product of a size and a loop variable, as in `A[i * N + j]`, hides its accesses."""
    indices = (x for b in kernel.blocks for load in (b.target, *b.loads) for x in load.indices)
    return any(
        any(size_atoms(atom.expr.as_index())) and atom.variables and not loads(atom.expr)
        for index in indices
        for atom in index.opaque_atoms()
    )


@dataclass
class _FixedForms:
    """Gives a kernel at fixed sizes: at the `wanted` ones, or with None at any."""

    kernel: Kernel
    target: Target
    database: Database
    wanted: set[frozenset[tuple[str, int]]] | None
    _made: dict[frozenset[tuple[str, int]], tuple[Kernel, Kernel]] = field(default_factory=dict)

    def __call__(self, sizes: Sizes) -> tuple[Kernel, Kernel] | None:
        key = frozenset((name, sizes[name]) for name in self.kernel.sizes if name in sizes)
        if not sizes or (self.wanted is not None and key not in self.wanted):
            return None
        if key not in self._made:
            fixed = as_kernel(self.kernel.specialize(**dict(key)))
            self._made[key] = fixed, best_kernel(fixed, self.target, self.database)
        return self._made[key]


def _stored_sizes(kernel: Kernel, target: Target, database: Database) -> Iterator[Sizes]:
    """The sizes for which a schedule of the kernel's fixed form is stored."""
    served = {x.fingerprint for x in _variant_records(kernel, target, database)}
    kinds = [(param.dtype, len(param.shape)) for param in kernel.params]
    for params in database.signatures(target):
        if [(x.dtype, len(x.shape)) for x in params] == kinds and not any(x.dims for x in params):
            with suppress(ArgumentError):
                found = sizes_of_shapes(kernel, [param.shape for param in params])
                sizes = {name: found[name] for name in kernel.sizes if name in found}
                with suppress(Error):
                    leaders = database.leaders(kernel.specialize(**sizes), target, 1)
                    if leaders and leaders[0].fingerprint not in served:
                        yield sizes


def stored_build(
    kernel: Kernel, target: Target, database: Database, check_bounds: bool = False
) -> Executable:
    """A kernel with its best stored schedule, else its default one, at each size."""
    if kernel.unread or (kernel.sizes and _is_slow_while_open(kernel)):
        return BySize(kernel, target, (), _FixedForms(kernel, target, database, None), check_bounds)
    typical = sizes_to_serve(kernel) if kernel.example and sizes_in(kernel) else None
    variants = stored_variants(kernel, target, database, typical)
    stored = _stored_sizes(kernel, target, database) if kernel.sizes else ()
    wanted = {frozenset(sizes.items()) for sizes in stored}
    if not wanted and len({each.kernel for each in variants}) == 1:
        return build_kernel(variants[0].kernel, target, check_bounds, original=kernel)
    exact = _FixedForms(kernel, target, database, wanted)
    return BySize(kernel, target, variants, exact, check_bounds)
