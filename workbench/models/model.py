"""A network that is ready to be built or tuned."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from workbench.builder.lengths import shown
from workbench.errors import ArgumentError
from workbench.ir.printer import structural_key
from workbench.ir.program import Kernel, as_kernel
from workbench.ir.sizes import specialized, unmet_requirement
from workbench.models.caches import sizes_of_a_step
from workbench.models.graph import Graph
from workbench.models.layers import Layers, Task, layers_of
from workbench.models.open_sizes import Domain
from workbench.models.outline import Outline, Stepping, outline_of
from workbench.models.plan import Plan
from workbench.models.rewrites import PATTERNS, simplified
from workbench.models.runner import ModelExecutable
from workbench.runtime.by_size import Sizes, Variant
from workbench.schedule.schedule import Schedule
from workbench.target import Target, as_target
from workbench.tuner.database import Database, as_database, best_kernel
from workbench.tuner.stored import stored_variants

TuningList: TypeAlias = Iterable[str] | str | None
#: For some tasks, a schedule; or several, each with the open sizes that it was chosen for.
Schedules: TypeAlias = Mapping[str, Schedule | list[tuple[Mapping[str, int], Schedule]]]
#: How many of a model's latest tuning lists a build looks through.
REMEMBERED_LISTS = 4
#: Where a decoder takes one token of each of several sequences, schedules suit so many.
USUAL_SEQUENCES = 8


def _entries(tuning_list: TuningList) -> list[str]:
    return [tuning_list] if isinstance(tuning_list, str) else list(tuning_list or ())


def _scheduled(task: Task, sch: Schedule) -> Kernel:
    """The kernel of a schedule, if that can stand in for the task's own."""
    if not isinstance(sch, Schedule):
        raise ArgumentError(f"The schedule of {task.name} is a {type(sch).__name__}.")
    if structural_key(as_kernel(sch.original)) != structural_key(task.kernel):
        raise ArgumentError(f"The schedule given for {task.name} is of another kernel.")
    return as_kernel(sch)


class Model:
    """What `wb.load_onnx` gives. Pass it to `wb.build`, `wb.tasks` or `wb.tune`."""

    def __init__(self, graph: Graph, domain: Domain, name: str) -> None:
        self.name = name
        self._graph, self._domain = graph, domain
        self._cut: dict[tuple[Target, frozenset[str]], Layers] = {}
        self._latest: dict[frozenset[str], Graph] = {}
        #: Schedules given to `use`, by the loops of their task and the kind of target.
        self._own: dict[tuple[Kernel, str], Schedule] = {}

    def __repr__(self) -> str:
        inputs = ", ".join(f"{n}: {x.type_text}" for n, x in self._graph.inputs.items())
        return f"<model {self.name}({inputs}) -> {', '.join(self.outputs)}>"

    @property
    def inputs(self) -> dict[str, tuple[Any, ...]]:
        """The shape of each input. An open length is given as text."""
        return {name: tuple(map(shown, node.shape)) for name, node in self._graph.inputs.items()}

    @property
    def outputs(self) -> dict[str, tuple[Any, ...]]:
        """The shape of each output, in the order in which a run gives them."""
        return {name: tuple(map(shown, node.shape)) for name, node in self._graph.outputs}

    @property
    def sizes(self) -> dict[str, int]:
        """The open sizes, each with the value that default schedules are chosen for."""
        return dict(self._domain.typical)

    @cached_property
    def _ops(self) -> frozenset[str]:
        return frozenset(op for node in self._graph.nodes for op in node.ops)

    @cached_property
    def _key(self) -> str:
        """Names the network's operators, in order. Other weights and sizes share it."""
        ops = " ".join(node.op for node in self._graph.nodes if node.op)
        return f"tuning_list {hashlib.sha256(ops.encode()).hexdigest()}"

    def _listed(self, tuning_list: TuningList) -> frozenset[str]:
        known = self._ops | {op for op, _, _ in PATTERNS}
        return frozenset(entry for entry in _entries(tuning_list) if entry in known)

    def _layers(self, target: Target, listed: frozenset[str]) -> Layers:
        layers = self._cut.get((target, listed))
        if layers is None:
            graph = self._latest.get(listed) or simplified(self._graph, listed)
            layers = layers_of(self._graph, graph, target, listed, self.sizes)
            # Each graph holds its own copy of the folded weights, so few are kept.
            self._latest = {listed: graph}
            self._cut = {**dict(list(self._cut.items())[-1:]), (target, listed): layers}
        return layers

    def tasks(self, target: Target | str = "cpu", tuning_list: TuningList = None) -> list[Task]:
        """Every distinct kernel, in the order of first use.

        An operator type in `tuning_list` is never fused into a task that an unlisted one heads.
        """
        tasks = self._layers(as_target(target), self._listed(tuning_list)).tasks
        ops, names = {op for task in tasks for op in task.ops}, [task.name for task in tasks]
        known = {*ops, *names, *self._ops}
        if unknown := [each for each in _entries(tuning_list) if each not in known]:
            raise ArgumentError(
                f"tuning_list has {', '.join(map(repr, unknown))}, which is not in this model. "
                f"Its operator types are {', '.join(sorted(ops))}. "
                f"Its tasks are {', '.join(names)}."
            )
        return list(tasks)

    def task(self, name: str, target: Target | str = "cpu", tuning_list: TuningList = None) -> Task:
        """The task that has a name."""
        tasks = {task.name: task for task in self.tasks(target, tuning_list)}
        if name not in tasks:
            raise ArgumentError(f"No task is called {name!r}. There are: {', '.join(tasks)}.")
        return tasks[name]

    def use(
        self,
        name: str,
        schedule: Schedule | None,
        target: Target | str = "cpu",
        tuning_list: TuningList = None,
    ) -> None:
        """Have later builds of this model use a schedule for a task. None takes it back."""
        task, kind = self.task(name, target, tuning_list), as_target(target).kind
        if schedule is None:
            self._own.pop((task.layer, kind), None)
        else:
            _scheduled(task, schedule)
            self._own[task.layer, kind] = schedule.copy()

    def own_schedule(self, task: Task, target: Target | str = "cpu") -> Schedule | None:
        """A copy of the schedule that `use` has set for a task, if there is one."""
        found = self._own.get((task.layer, as_target(target).kind))
        return None if found is None else found.copy()

    def remember(self, database: Any, tuning_list: TuningList) -> None:
        """Note in a database how the model was cut, so that a later build finds its records."""
        if listed := self._listed(tuning_list):
            as_database(database).remember(self._key, json.dumps(sorted(listed)))

    def recalled_list(self, target: Target | str = "cpu", database: Any = None) -> list[str]:
        """The tuning list that a build uses if it is given none.

        Of the empty list and those that the model was tuned with, it is the one under which the
        most tasks have records.
        """
        target, database = as_target(target), as_database(database)
        notes = database.recalled(self._key)[:REMEMBERED_LISTS]
        if not notes:
            return []

        def coverage(listed: list[str]) -> tuple[int, int]:
            tasks = self._layers(target, self._listed(listed)).tasks
            found = [bool(database.leaders(task.kernel, target, 1)) for task in tasks]
            return sum(found), -len(tasks)

        return max([[], *map(json.loads, notes)], key=coverage)

    def _outline(
        self,
        target: Target,
        database: Database | str | None,
        schedules: Schedules | None,
        tuning_list: TuningList,
    ) -> Outline:
        database, schedules = as_database(database), schedules or {}
        if tuning_list is None and not schedules:
            tuning_list = self.recalled_list(target, database)
        layers = self._layers(target, self._listed(tuning_list))
        names = [task.name for task in layers.tasks]
        if unknown := [name for name in schedules if name not in names]:
            raise ArgumentError(f"No task is called {unknown[0]!r}. There are: {', '.join(names)}.")
        variants: dict[str, Sequence[Variant]] = {}
        for task in layers.tasks:
            chosen = schedules.get(task.name, self._own.get((task.layer, target.kind)))
            if chosen is not None:
                pairs = chosen if isinstance(chosen, list) else [({}, chosen)]
                variants[task.name] = [Variant(at, _scheduled(task, sch)) for at, sch in pairs]
            elif target.kind == "reference":
                variants[task.name] = [Variant({}, task.kernel)]
            else:
                variants[task.name] = stored_variants(task.kernel, target, database, task.sizes)
        steppings = tuple(self._steppings(layers, variants, target, database))
        return outline_of(self.name, layers, variants, self._domain, steppings)

    def _steppings(
        self,
        layers: Layers,
        variants: Mapping[str, Sequence[Variant]],
        target: Target,
        database: Database,
    ) -> Iterator[Stepping]:
        """A product of one row wants another schedule than a product of many.

        So does one with a row for each of several sequences, which should read its weights once.
        """

        def kernels(tasks: Iterable[Task], sizes: Sizes, usual: Sizes) -> dict[str, Kernel]:
            found = {}
            for task in tasks if target.kind != "reference" else ():
                own = {name: sizes[name] for name in task.sizes if name in sizes}
                if not own or any(own.items() <= x.sizes.items() for x in variants[task.name]):
                    continue
                if (task.layer, target.kind) in self._own or database.pinned(task.kernel, target):
                    continue
                if not unmet_requirement(task.kernel, own):
                    typical = {x: usual.get(x, n) for x, n in task.sizes.items() if x not in own}
                    fixed = specialized(task.kernel, own)
                    found[task.name] = best_kernel(fixed, target, database, typical)
            return found

        tokens, batch = sizes_of_a_step(self._graph)
        if tokens or batch:
            yield Stepping(tokens | batch, kernels(layers.tasks, tokens | batch, {}))
        if tokens and batch:
            summing = (x for x in layers.tasks if any("reduce" in b.kinds for b in x.layer.blocks))
            yield Stepping(tokens, kernels(summing, tokens, dict.fromkeys(batch, USUAL_SEQUENCES)))

    def plan(
        self,
        target: Target | str = "cpu",
        database: Database | str | None = None,
        schedules: Schedules | None = None,
        tuning_list: TuningList = None,
    ) -> Plan:
        """The scheduled kernels, their calls and their memory at `sizes`. Nothing is compiled."""
        return self._outline(as_target(target), database, schedules, tuning_list).at(self.sizes)

    def build_for(
        self,
        target: Target | str = "cpu",
        database: Database | str | None = None,
        schedules: Schedules | None = None,
        tuning_list: TuningList = None,
    ) -> ModelExecutable:
        """Compile each task as `schedules` has it, else as `database` does, else by default."""
        target = as_target(target)
        return self._executable(
            self._outline(target, database, schedules, tuning_list), target, database
        )

    def _executable(
        self, outline: Outline, target: Target, database: Database | str | None
    ) -> ModelExecutable:
        return ModelExecutable(outline, target)
