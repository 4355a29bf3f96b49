"""What an explorer shows, and its answers to the page. It knows nothing of Jupyter."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from workbench.analysis.footprints import capacities
from workbench.coach.assembly import assembly
from workbench.errors import ArgumentError, Error
from workbench.ir.program import Kernel, Statement
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import sites
from workbench.schedule.editing import at_state, changed_kernel, skew_hint, with_edit, with_step
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import handle_for, unique_name
from workbench.schedule.history import State, difference
from workbench.schedule.schedule import Schedule
from workbench.target import Target
from workbench.ui.display import counted
from workbench.ui.explorer import code, forms, pictures, sources, stills
from workbench.ui.explorer.coaching import Case, Coaching, level_of
from workbench.ui.explorer.code import Json
from workbench.ui.explorer.history import History, Waypoint
from workbench.ui.explorer.journal import Journal
from workbench.ui.explorer.sizes import Sizes, completed, first_sizes, size_names, sizes_text, sweep
from workbench.ui.explorer.times import Times
from workbench.ui.explorer.timing import Bench, Subject
from workbench.ui.highlight import token_lines

#: Legal on any kernel, but of no use on a CPU.
_FOR_GPUS = ("bind", "double_buffer")


class Presenter:
    """Each `ask_` method answers the page's request of that name with plain data.

    Requests name the step that the page was showing, since code may have moved on meanwhile.
    """

    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        baselines: Mapping[str, Any],
        timed: Callable[[], None],
        cell: str,
        sizes: Mapping[str, Any] | None = None,
        coach: object = True,
    ) -> None:
        #: For each kernel, the sizes that the code gave, and those that it is shown at now.
        self._first_sizes = first_sizes(schedule.original, sizes)
        self.sizes = dict(self._first_sizes)
        #: The size that the plot of speed varies, or "" for all; and whether that plot is on show.
        self._axis, self.is_sweeping = "", False
        self.schedule = schedule
        self.target = target
        self.history = History(schedule.state)
        self.journal = Journal(schedule.state, cell)
        self.bench = Bench(target, baselines, timed)
        self.kernel_name = self.history.current.kernel or next(iter(schedule.mod))
        self.is_exact = False
        self.coaching = Coaching(level_of(coach), self.bench, self._case(self.history.current))
        #: The step whose explanation code has asked the page to show, and how often it has asked.
        self._explained: tuple[Waypoint | None, int] = None, 0
        self._followed = self.history.current, schedule.state
        #: The steps that the latest edit made. The next notch of its slider replaces them.
        self._tried: set[Waypoint] = set()
        self._still: tuple[tuple[Kernel, Sizes] | None, list[str]] = None, []
        # Cells, clicks and timings each have a thread. Never call the schedule with this held:
        # the schedule holds its own lock while it tells of a change.
        self.lock = threading.RLock()

    def follow(self) -> None:
        """Catch up with the schedule, and show the kernel that has changed."""
        with self.lock:
            state, before = self.schedule.state, self.history.current
            self.journal.visit(state)
            node = self.history.current = self.history.visit(state)
            self._followed = node, state
            if node is not before:
                moved = before if before.parent is node else node
                self.kernel_name = moved.kernel or self.kernel_name
            self.coaching.show(self._case(node))
            self.bench.show(self._subject(self.kernel_name, node.line(), self.is_sweeping))

    def _case(self, node: Waypoint, name: str = "") -> Case:
        name = name or self.kernel_name
        return Case(node.state, name, self.sizes[name])

    def explain(self) -> None:
        self._explained = self.history.current, self._explained[1] + 1

    def _subject(self, name: str, nodes: Iterable[Waypoint], is_swept: bool = False) -> Subject:
        return Subject(
            self.history.start.state.mod[name],
            self.history.current.state.mod[name],
            [x.state.mod[name] for x in nodes],
            self.sizes[name],
            self.sizes[name] == self._first_sizes[name],
            [sizes for _, sizes in self._sweep(name)] if is_swept else (),
        )

    def _axis_of(self, name: str) -> str:
        sizes = sizes_in(self.history.start.state.mod[name])
        return self._axis if any(size.name == self._axis for size in sizes) else ""

    def _sweep(self, name: str) -> list[tuple[int, Sizes]]:
        original = self.history.start.state.mod[name]
        return sweep(original, self.sizes[name], self._axis_of(name)) if sizes_in(original) else []

    def time_every_step(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self.lock:
            nodes = list(self.history.nodes.values())
            names = dict.fromkeys([self.kernel_name, *self.schedule.mod])
            subjects = [self._subject(name, nodes) for name in names]
            subjects.append(self._subject(self.kernel_name, (), is_swept=True))
        for subject in subjects:
            self.bench.finish(subject, deadline)

    def adopt(self, found: Schedule) -> None:
        """Take the steps of another schedule of these kernels, as a branch from the start."""
        sch = at_state(self.history.start.state)
        found.trace.apply_to_schedule(sch)
        changed = [name for name, kernel in self.schedule.mod.items() if sch.mod[name] != kernel]
        if changed and self.kernel_name not in changed:
            self.kernel_name = changed[0]
        self._go_to(sch.state)

    def _go_to(self, state: State, by_way_of: Sequence[State] = ()) -> None:
        """Move the schedule, and stay with the kernel on show."""
        with self.lock:
            self.journal.visit(*by_way_of, state)
            for each in (*by_way_of, state):
                self.history.current = self.history.visit(each)
        self.schedule.restore(state)

    def _node(self, node: int) -> Waypoint:
        if node not in self.history.nodes:
            raise ArgumentError("That step is gone.")
        return self.history.nodes[node]

    def _kernel(self, node: int) -> Kernel:
        return self._node(node).state.mod[self.kernel_name]

    def _state(self, node: int) -> State:
        """With the look-ups that code has made since, if it is the present step."""
        latest, state = self._followed
        return state if latest.id == node else self._node(node).state

    def view_of(self, node: Waypoint, name: str, script: str, is_exact: bool = False) -> Json:
        kernel = node.state.mod[name]
        sizes, original = dict(self.sizes[name]), self.history.start.state.mod[name]
        lengths = {size.name for size in sizes_in(original)}
        change = difference((node.parent or node).state.mod[name], kernel)
        return {
            "kernels": list(node.state.mod),
            "kernel": name,
            "target": self.target.kind,
            "coach": self.coaching.level,
            "capacities": capacities(self.target.processor),
            "node": node.id,
            "number": node.state.steps,
            "isExact": is_exact,
            "lines": code.lines(kernel, is_exact),
            "source": code.source_text(kernel, original),
            "places": code.places(kernel, self.target, self.sizes[name]),
            "sizes": [
                {"name": each, "value": sizes.get(each), "isSize": each in lengths}
                for each in size_names(original)
            ],
            "created": [each.id for each in change.created],
            "history": node.rows(),
            "groups": node.tip().groups,
            "script": script,
            "scriptLines": token_lines(script),
        }

    def view(self, script: str) -> Json:
        offers = [
            {
                "name": work.path.name,
                "steps": len(work.steps),
                "sizes": sizes_text(tuple(work.sizes.get(self.kernel_name, {}).items())),
                "changed": work.changed,
                "isOfThisCell": work.cell == self.journal.cell,
                "isOfThisProgram": work.program == self.journal.program,
            }
            for work in self.journal.offers({x: dict(each) for x, each in self.sizes.items()})
        ]
        view = self.view_of(self.history.current, self.kernel_name, script, self.is_exact)
        explained = self._explained[1] * (self._explained[0] is self.history.current)
        return view | {"offers": offers, "problem": self.journal.problem, "explained": explained}

    @property
    def times(self) -> Times:
        return Times(self.bench, self.history, self.sizes)

    def timings(self, name: str, is_for_page: bool = False) -> Json:
        """A saved page needs all that there is, and a live one only what it shows."""
        subject = self._subject(name, (), is_swept=is_for_page or self.is_sweeping)
        points = self._sweep(name) if subject.sweep else []
        swept = self.times.sweep(name, subject, points) | {"axis": self._axis_of(name)}
        nodes = self.history.nodes.values() if is_for_page else [self.history.current]
        coach = {str(x.id): self.coaching.findings(self._case(x, name)) for x in nodes}
        if is_for_page:
            coach = {key: {"profile": found["profile"]} for key, found in coach.items()}
        return self.times.of(name) | {"sweep": swept, "coach": coach}

    def _place(self, node: int, place: int) -> tuple[Kernel, Statement]:
        kernel = self._kernel(node)
        if place not in sites(kernel):
            raise ArgumentError("That loop or block is gone.")
        return kernel, sites(kernel)[place].node

    def ask_options(self, node: int, place: int) -> list[Json]:
        """The primitives for a loop or block, each with its form, and why not if it is refused."""
        kernel, statement = self._place(node, place)
        sch = at_state(self._state(node))
        sch.work_on(kernel.name)
        options = sch.legal_steps(handle_for(kernel, statement))
        return [
            {
                "isLegal": option.legal,
                "reason": option.reason,
                "form": forms.form(
                    kernel,
                    name,
                    option.arguments or forms.first_arguments(kernel, name, statement),
                    self.sizes[kernel.name],
                    unique_name(kernel, statement),
                ),
            }
            for name, option in options.items()
            if self.target.is_gpu or name not in _FOR_GPUS
        ]

    def ask_form(self, step: int) -> Json:
        return self._form_of(self._node(step).state)

    def _form_of(self, step: State) -> Json:
        return forms.form_of_step(step, self.sizes[changed_kernel(step).name])

    def _outcome(self, state: State, form: Json, step: int | None) -> State:
        """The state after a new step or an idea, or after the earlier step `step` is changed."""
        if "idea" in form:
            case = Case(state, self.kernel_name, self.sizes[self.kernel_name])
            return self.coaching.after(case, form["idea"])
        if step is None:
            return with_step(state, self.kernel_name, form["name"], forms.read(form))
        number = self._node(step).state.steps
        edited = next((x for x in state.lineage() if x.action and x.steps == number), None)
        if edited is None:
            raise ArgumentError("That step is not among those taken.")
        return with_edit(state, edited, forms.read(form, self._form_of(edited)))

    def ask_preview(self, node: int, form: Json, step: int | None = None) -> Json:
        state = self._state(node)
        try:
            after = self._outcome(state, form, step).mod[self.kernel_name]
        except ScheduleError as error:
            refusal, is_conflict = code.refusal(error), step is None and bool(error.conflict)
            if is_conflict and (hint := skew_hint(state, lambda x: self._outcome(x, form, None))):
                refusal["hint"] = hint
            is_drawable = is_conflict and form["name"] in pictures.DRAWABLE_REFUSALS
            return {"refusal": refusal | {"isDrawable": is_drawable}}
        return {"diff": code.diff(self._kernel(node), after, self.is_exact)}

    def ask_remedy(self, node: int, form: Json, step: None = None) -> Json | None:
        if "idea" in form:
            return None
        return self.coaching.remedy(self._case(self._node(node)), form["name"], forms.read(form))

    def ask_suggest(self, is_wanted: bool) -> None:
        self.coaching.suggest(is_wanted)

    def ask_explain(self, is_wanted: bool) -> None:
        self.coaching.is_explaining = is_wanted

    def ask_apply(
        self, node: int, form: Json, step: int | None = None, is_retry: bool = False
    ) -> Json:
        """With `is_retry`, the edit replaces the one just before it, from the same form."""
        if node != self.history.current.id:
            raise ArgumentError("The schedule has changed meanwhile, so that step was not taken.")
        try:
            state = self._outcome(self._state(node), form, step)
        except ScheduleError:
            return self.ask_preview(node, form, step)
        if step is None:
            self.schedule.restore(state)
            return {}
        undone = [x.state for x in self._node(node).line() if x.state.steps > state.steps]
        tip = state
        for each in reversed(undone):
            with suppress(ScheduleError):
                tip = self._outcome(each, form, step)
                state = next(x for x in tip.lineage() if x.action and x.steps == state.steps)
                break
        lost = len(undone) - (tip.steps - state.steps)
        self._note_edit(tip, is_retry and not lost)
        self._go_to(state)
        later = counted(lost, "undone step")
        return {"note": f"The edit leaves out {later}, kept in the old branch."} if lost else {}

    def _note_edit(self, tip: State, is_retry: bool) -> None:
        with self.lock:
            known = set(self.history.nodes.values())
            self.journal.visit(tip)
            line = set(self.history.visit(tip).path())
            tried = self._tried if is_retry and self.history.current in self._tried else set()
            spare = tried - line
            if all(spare.issuperset(node.children) for node in spare):
                self.history.current = self.history.visit(tip)
                self.history.drop(spare)
                self.journal.drop(node.state for node in spare)
            self._tried = (line - known) | (line & tried)

    def ask_restore(self, name: str) -> Json:
        """Take in the history of an earlier explorer, and go to where that ended."""
        if (work := self.journal.take(name)) is None:
            return {}
        states, lost = work.replayed(self.history.start.state)
        with self.lock:
            self.kernel_name = self.history.visit(states[-1]).kernel or self.kernel_name
        notes = [f"{counted(lost, 'step')} could not be taken again."] if lost else []
        for kernel, sizes in work.sizes.items():
            try:
                self.resize(kernel, sizes)
            except Error as error:
                notes.append(f"The sizes could not be chosen again. {error}")
        self._go_to(states[-1], states)
        return {"note": " ".join(notes)} if notes else {}

    def resize(self, kernel: str, given: Mapping[str, Any]) -> None:
        """Show a kernel at these sizes, and at usual ones for the rest."""
        with self.lock:
            sizes = completed(self.history.start.state.mod[kernel], given)
            if sizes != self.sizes[kernel]:
                self.sizes[kernel] = sizes
                self.journal.resize(kernel, dict(sizes))

    def ask_resize(self, kernel: str, name: str, value: Any) -> None:
        given = dict(self.sizes[kernel]) | {name: value}
        self.resize(kernel, {key: each for key, each in given.items() if each is not None})

    def ask_go_to_length(self, length: int) -> None:
        """Take the sizes of a point on the plot."""
        if sizes := dict(self._sweep(self.kernel_name)).get(length):
            self.resize(self.kernel_name, dict(sizes))

    def ask_sweep(self, is_wanted: bool, axis: str | None = None) -> None:
        self.is_sweeping, self._axis = is_wanted, self._axis if axis is None else axis

    def ask_undo(self) -> None:
        if self.history.current.parent:
            self.schedule.undo()

    def ask_redo(self) -> None:
        if following := self.history.current.next:
            try:
                self.schedule.redo()
            except ScheduleError:  # After a jump, only the tree knows the way on.
                self.schedule.restore(following.state)

    def ask_jump(self, node: int) -> None:
        self.schedule.restore(self._node(node).state)

    def ask_show(self, kernel: str, is_exact: bool) -> None:
        self.kernel_name, self.is_exact = self.schedule.mod[kernel].name, is_exact

    def ask_compare(self, first: int, second: int) -> list[Json]:
        return code.diff(self._kernel(first), self._kernel(second), self.is_exact)

    def ask_retime(self) -> None:
        current, sizes = self._kernel(self.history.current.id), self.sizes[self.kernel_name]
        baselines = [(self._kernel(0), sizes, name) for name in self.bench.baselines or ["numpy"]]
        swept = self._sweep(self.kernel_name) if self.is_sweeping else []
        profile = self.coaching.case.key("profile")
        for key in ((current, sizes), profile, *baselines, *((current, x, None) for _, x in swept)):
            self.bench.forget(key)

    def ask_roofs(self, again: bool = False) -> None:
        if again:
            self.bench.forget(self.bench.roofs_key)
        self.bench.wants_roofs = True

    def ask_source(self, node: int, form: str, arch: str = "") -> Json:
        kernels, sizes = (self._kernel(node), self._kernel(0)), self.sizes[self.kernel_name]
        found = sources.source(*kernels, self.target, sizes, form, arch)
        if form != "asm":
            return found
        sampled = None if arch else self.coaching.sampled(self._case(self._node(node)))
        listed = sampled or assembly(kernels[0], sources.cpu_for(self.target, arch))
        return found | sources.assembly_sections(listed)

    @property
    def cached(self) -> Target | None:
        """The target whose cache the Order picture simulates, if any."""
        return self.target if self.target.kind == "cpu" and self.coaching.level != "off" else None

    def ask_order(self, node: int, form: Json | None = None, step: int | None = None) -> Json:
        """The order of iteration now; or with `form`, after that step, even if it is refused."""
        state, refused, sizes = self._state(node), None, self.sizes[self.kernel_name]
        if form is None:
            picture = pictures.order_picture(state, self.kernel_name, sizes, None, self.cached)
            self._still = (self._kernel(node), sizes), stills.order_still(picture)
            return picture
        try:
            state = self._outcome(state, form, step)
        except ScheduleError as error:
            if error.conflict and step is None and form["name"] in pictures.DRAWABLE_REFUSALS:
                refused = form["name"], forms.read(form), error.conflict.buffer
        return pictures.order_picture(state, self.kernel_name, sizes, refused, self.cached)

    def ask_threads(self, node: int) -> Json:
        kernel, sizes = self._kernel(node), self.sizes[self.kernel_name]
        picture = pictures.threads_picture(kernel, self._kernel(0), self.target, sizes)
        self._still = (kernel, sizes), pictures.threads_still(picture)
        return picture

    def ask_request(self, node: int, choice: list[int]) -> str:
        kernels, sizes = (self._kernel(node), self._kernel(0)), self.sizes[self.kernel_name]
        return pictures.request_picture(*kernels, self.target, sizes, choice)

    def still(self) -> list[str]:
        """The latest picture of the kernel as it is now, as SVG, if one has been drawn."""
        subject, drawn = self._still
        now = self._kernel(self.history.current.id), self.sizes[self.kernel_name]
        return drawn if subject == now else []
