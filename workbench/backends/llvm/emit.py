"""A lowered function as an LLVM module.

The entry point is `void entry(ptr arguments, ptr context)`. `arguments` holds one pointer for each
parameter, and then a word for each open size. `context` holds four 64-bit words: the scratch
memory, aligned to 64 bytes; the number of threads; and two that start as 0 and report a failed
check, its number plus one and the index. A call with parallel loops needs `wb_parallel` from
`pool`, and a long one `wb_poll` from `polling`, which reports an interrupt in the same word.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import groupby

from workbench.backends.llvm.builder import Builder, LlvmValue, constant, scalar_type, vector_type
from workbench.backends.llvm.horizontal import emit_horizontal
from workbench.backends.llvm.interleaving import emit_interleaved
from workbench.backends.llvm.invocations import definition, emit_invocation
from workbench.backends.llvm.lines import LineTable
from workbench.backends.llvm.polling import (
    BUDGET,
    HEAVY,
    STRIP,
    Countdown,
    WorkBounds,
    leave_if_reported,
)
from workbench.backends.llvm.transposes import RUN, preload_transposed
from workbench.backends.llvm.values import ValueEmitter, padded_width
from workbench.ir.dtypes import i64
from workbench.ir.expr import TRUE, all_of, holds
from workbench.ir.index import Index, Var
from workbench.ir.program import LoopKind
from workbench.lower.nodes import (
    For,
    Function,
    Gate,
    If,
    Instruction,
    Invocation,
    Place,
    Prefetch,
    Store,
    instructions,
    stores,
)
from workbench.lower.storage import ALIGNMENT
from workbench.target import Processor

ENTRY = "entry"
CONTEXT_WORDS = 4

_REPORT = """
define internal void @report(ptr %context, i64 %check, i64 %index) cold nounwind {
  %number = add i64 %check, 1
  %slot = getelementptr i64, ptr %context, i64 2
  %pair = cmpxchg ptr %slot, i64 0, i64 %number seq_cst seq_cst
  %first = extractvalue { i64, i1 } %pair, 1
  br i1 %first, label %write, label %done
write:
  %value = getelementptr i64, ptr %context, i64 3
  store i64 %index, ptr %value
  br label %done
done:
  ret void
}
"""


def emit_module(
    function: Function, processor: Processor, polls: bool = True, lines: LineTable | None = None
) -> str:
    """Without `polls`, the code needs no Python, and cannot be interrupted.

    With `lines`, the code is the same, and its assembly says where each instruction comes from.
    """
    module = _Module(function, processor, polls, lines)
    is_serial = not any(
        isinstance(each, For) and each.kind is LoopKind.PARALLEL
        for each in instructions(function.body)
    )
    body = _Body(module, "body", module.is_long(function.body), is_task=False)
    body.instructions(function.body)
    # Tasks reach the same memory through pointers of their own, which `noalias` would forbid.
    body.finish(noalias=is_serial)
    code = Builder(module.declarations)
    code.do(f"call void @body(ptr %arguments, ptr %context{module.pointers(code, '0')})")
    module.define(f"void @{ENTRY}(ptr %arguments, ptr %context)", code)
    calls = {x.value: None for x in stores(function.body) if isinstance(x.value, Invocation)}
    module.definitions += [definition(x.intrinsic, x.code, module.declarations) for x in calls]
    width = processor.vector_bytes * 8
    return "\n".join(
        [
            f'target triple = "{processor.triple}"\n',
            *module.definitions,
            _REPORT if function.checks else "",
            *sorted(module.declarations),
            *(lines.metadata if lines else ()),
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}" '
            f'"prefer-vector-width"="{width}" "no-builtins" }}\n',
        ]
    )


def _word(code: Builder, base: str, position: int, kind: str = "ptr") -> str:
    return code.let(
        f"load {kind}, ptr {code.let(f'getelementptr i64, ptr {base}, i64 {position}')}"
    )


class _Module:
    def __init__(
        self, function: Function, processor: Processor, polls: bool, lines: LineTable | None
    ) -> None:
        self.function = function
        self.lines = lines
        self.polls = polls
        self.work = WorkBounds()
        self.processor = processor
        self.declarations: set[str] = set()
        self.definitions: list[str] = []
        self.tasks = 0
        self.scratch = [a for a in function.allocations if a.place in (Place.SHARED, Place.PRIVATE)]
        #: The buffers that every function receives as pointers.
        self.passed = [*function.params, *(allocation.buffer for allocation in self.scratch)]

    def is_long(self, body: Sequence[Instruction]) -> bool:
        return self.polls and self.work(body) > BUDGET

    def define(self, header: str, code: Builder, scope: str = "") -> None:
        head = f"define {header} #0{scope and f' !dbg {scope}'} {{"
        self.definitions.append(
            "\n".join([head, "entry:", *code.allocas, *code.lines, "  ret void\n}\n"])
        )

    def emitter(self, code: Builder) -> ValueEmitter:
        values, function = ValueEmitter(code, self.processor), self.function
        sizes = enumerate(function.sizes, len(function.params))
        values.sizes = {size: _word(code, "%arguments", n, "i64") for n, size in sizes}
        values.pitches = dict(function.pitches)
        return values

    def _open_scratch(self, code: Builder, thread: str) -> Iterator[str]:
        """The offsets of the buffers that open sizes decide, for one thread."""
        values, function = self.emitter(code), self.function
        threads = _word(code, "%context", 1, "i64")
        start = code.let(f"mul i64 {threads}, {function.private_bytes}")
        start = code.let(f"add i64 {start}, {function.shared_bytes}")
        for _, place, _, room in self.scratch:
            if room:
                size, is_private = values.index(room).name, place is Place.PRIVATE
                own, total = (
                    code.let(f"mul i64 {size}, {n}")
                    for n in ((thread, threads) if is_private else (0, 1))
                )
                yield code.let(f"add i64 {start}, {own}")
                start = code.let(f"add i64 {start}, {total}")

    def pointers(self, code: Builder, thread: str) -> str:
        """Work out the pointers in `passed`, as arguments of a call."""
        function = self.function
        found = [_word(code, "%arguments", n) for n in range(len(function.params))]
        if self.scratch:
            shared = _word(code, "%context", 0)
            own = code.let(f"mul i64 {thread}, {function.private_bytes}")
            own = code.let(f"add i64 {own}, {function.shared_bytes}")
            private = code.let(f"getelementptr i8, ptr {shared}, i64 {own}")
            rest = self._open_scratch(code, thread)
            for _, place, offset, room in self.scratch:
                base = shared if place is Place.SHARED or room else private
                start = next(rest) if room else offset
                found.append(code.let(f"getelementptr i8, ptr {base}, i64 {start}"))
        return "".join(f", ptr {pointer}" for pointer in found)


class _Body:
    """One LLVM function: the kernel's own code, or a range of a parallel loop."""

    def __init__(
        self, module: _Module, name: str, polls: bool, is_task: bool, outer: Sequence[Var] = ()
    ) -> None:
        self.module = module
        self.name = name
        self.code = Builder(module.declarations)
        self.scope = module.lines.new_scope(name) if module.lines else ""
        self.countdown = Countdown(self.code) if polls else None
        self.values = module.emitter(self.code)
        self.values.pointers = {buffer: f"%p{n}" for n, buffer in enumerate(module.passed)}
        self.values.variables = {variable: f"%outer{n}" for n, variable in enumerate(outer)}
        self.numbers = [*self.values.variables.values(), *(["%begin", "%end"] if is_task else [])]
        for buffer, place, *_ in module.function.allocations:
            if place in (Place.STACK, Place.PRIVATE):
                self.values.private.add(buffer)
            if place is Place.REGISTER:
                kind = vector_type(scalar_type(buffer.dtype), padded_width(buffer.size))
                self.values.pointers[buffer] = self.code.let(f"alloca {kind}")
            elif place is Place.STACK:
                size = buffer.size * buffer.dtype.bytes
                self.values.pointers[buffer] = self.code.let(
                    f"alloca [{size} x i8], align {ALIGNMENT}"
                )

    def finish(self, noalias: bool) -> None:
        count = len(self.module.function.params)
        params = ["ptr %arguments", "ptr %context"] + [
            f"ptr{' noalias' * noalias}{f' align {ALIGNMENT}' * (n >= count)} %p{n}"
            for n in range(len(self.module.passed))
        ]
        params += [f"i64 {name}" for name in self.numbers]
        self.module.define(
            f"internal void @{self.name}({', '.join(params)})", self.code, self.scope
        )

    def locate(self, instruction: Instruction) -> None:
        """Have the code that follows count as an instruction's, if a line is known for that."""
        if self.module.lines and (location := self.module.lines.location(instruction, self.scope)):
            self.code.location = location

    def instructions(self, body: Sequence[Instruction]) -> None:
        around = self.code.location
        for is_store, group in groupby(body, lambda each: isinstance(each, Store)):
            run = list(group)
            if is_store and len(run) >= RUN:
                self.locate(run[0])
                preload_transposed(self.values, stores(run))
            self.sequence(run)
            self.code.location = around

    def sequence(self, body: Sequence[Instruction]) -> None:
        done = 0
        for position, each in enumerate(body):
            if position >= done:
                self.locate(each)
                place = self.values, body, position
                done = position + (emit_horizontal(*place) or emit_interleaved(*place))
            if position < done:
                continue
            if isinstance(each, For):
                start = self.values.index(each.start)
                stop = start if each.is_binding else self.values.index(each.stop)
                (self.parallel if each.kind is LoopKind.PARALLEL else self.loop)(each, start, stop)
            elif isinstance(each, If):
                self.branch(each)
            elif isinstance(each, Prefetch):
                pointer = f"ptr {self.values.address(each.buffer, each.index)}"
                self.code.call("llvm.prefetch.p0", "void", [pointer, "i32 0", "i32 3", "i32 1"])
            elif isinstance(each.value, Invocation):
                emit_invocation(self.values, each.value)
            else:
                self.values.store(each)

    def nested(self, body: Sequence[Instruction], given: Sequence[Index] = ()) -> None:
        facts = self.values.facts
        self.values.facts = (*facts, *(x for x in given if x.is_affine and x.low < 0))
        self.values.scoped(lambda: self.instructions(body))
        self.values.facts = facts

    def branch(self, branch: If) -> None:
        code = self.code
        then, otherwise, join = (code.fresh(name) for name in ("then", "else", "join"))
        code.branch(self.values.holds(branch.guards), then, otherwise if branch.otherwise else join)
        for label, body in ((then, branch.then), (otherwise, branch.otherwise)):
            if body or label == then:
                code.start(label)
                self.nested(body, branch.guards if label == then else ())
                code.jump(join)
        code.start(join)

    def passes(self, gate: Gate) -> LlvmValue:
        values, code = self.values, self.code
        values.lane = gate.lane
        test = code.frozen(values.expr(all_of([*map(holds, gate.guards), gate.condition])))
        if gate.lane:
            test = code.any_lane(code.binary("and", test, values.active()))
        values.lane = None
        return test

    def leave_unless(self, gates: Sequence[Gate], label: str, first: Callable[[], None]) -> None:
        """If no gate passes, emit `first` and jump to a label."""
        code = self.code
        leave, proceed = code.fresh("leave"), code.fresh("open")
        tests = self.values.scoped(lambda: [*map(self.passes, gates)])
        code.branch(reduce(partial(code.binary, "or"), tests), proceed, leave)
        code.start(leave)
        first()
        code.jump(label)
        code.start(proceed)

    def loop(self, loop: For, start: LlvmValue, stop: LlvmValue) -> None:
        code, countdown, work = self.code, self.countdown, self.module.work
        ended = code.fresh("ended") if loop.gates else ""
        # With strides that a call decides, LLVM's search for cheaper addresses would take nine
        # tenths of the build. So they are made cheap here, and a hint that makes no code hides the
        # counter from that search.
        is_innermost = not any(isinstance(each, For) for each in instructions(loop.body))
        lifts = bool(self.values.pitches) and is_innermost and not loop.is_binding

        def iteration(variable: LlvmValue, uncounted: LlvmValue | None = None) -> LlvmValue:
            hidden = code.intrinsic("expect", variable, constant(0, i64)) if lifts else variable
            self.values.variables[loop.var] = hidden.name
            if loop.gates:
                self.leave_unless(loop.gates, ended, lambda: count(uncounted, variable))
            self.nested(loop.body, [loop.stop - 1 - Index.of(loop.var)])
            del self.values.variables[loop.var]
            return code.with_constant("add nsw", variable, 1)

        def count(first: LlvmValue | None, end: LlvmValue) -> None:
            if countdown and first:
                done = code.binary("sub nsw", end, first)
                countdown.spend(code.with_constant("mul", done, work(loop.body)).name)

        def counted_iteration(variable: LlvmValue) -> LlvmValue:
            assert countdown
            # First, since LLVM would sink the body's arithmetic past a branch at its end.
            countdown.spend(work(loop.body, longest=STRIP))
            return iteration(variable)

        def counted_strip(variable: LlvmValue) -> LlvmValue:
            left = code.binary("sub nsw", stop, variable)
            length = code.intrinsic("smin", left, constant(STRIP // work(loop.body), i64))
            end = code.binary("add nsw", variable, length)
            code.repeat(variable, end, partial(iteration, uncounted=variable))
            count(variable, end)
            return end

        if loop.is_binding:
            iteration(start)
            return
        step: Callable[[LlvmValue], LlvmValue] = iteration
        if countdown and work([loop]) > STRIP:
            step = counted_strip if work(loop.body) < HEAVY else counted_iteration
        with self.values.lifting(loop.var) if lifts else nullcontext():
            code.repeat(start, stop, step, loop.may_be_empty)
        if loop.gates:
            code.jump(ended)
            code.start(ended)

    def parallel(self, loop: For, start: LlvmValue, stop: LlvmValue) -> None:
        module, code = self.module, self.code
        module.tasks += 1
        name = f"task{module.tasks}"
        outer = self.values.variables
        part = _Body(module, f"{name}.body", module.is_long([loop]), True, list(outer))
        part.locate(loop)
        if part.countdown:
            # After an interrupt, the pool still hands out the rest of the range.
            slot = part.code.let("getelementptr i64, ptr %context, i64 2")
            report = part.code.let(f"load atomic i64, ptr {slot} monotonic, align 8")
            leave_if_reported(part.code, report)
        part.loop(loop, LlvmValue("%begin", i64), LlvmValue("%end", i64))
        part.finish(noalias=True)

        task = Builder(module.declarations)
        task.do("%arguments = load ptr, ptr %frame")
        task.do(f"%context = load ptr, ptr {task.let('getelementptr i64, ptr %frame, i64 1')}")
        numbers = "".join(f", i64 {_word(task, '%frame', n + 2, 'i64')}" for n in range(len(outer)))
        arguments = f"ptr %arguments, ptr %context{module.pointers(task, '%thread')}{numbers}"
        task.do(f"call void @{name}.body({arguments}, i64 %begin, i64 %end)")
        module.define(f"internal void @{name}(ptr %frame, i64 %begin, i64 %end, i64 %thread)", task)

        frame = code.fresh("%frame")
        code.allocas.append(f"  {frame} = alloca [{len(outer) + 2} x i64]")
        for n, word in enumerate(
            ["ptr %arguments", "ptr %context", *(f"i64 {x}" for x in outer.values())]
        ):
            code.do(f"store {word}, ptr {code.let(f'getelementptr i64, ptr {frame}, i64 {n}')}")
        threads = _word(code, "%context", 1, "i64")
        if loop.is_worth_sharing != TRUE:
            test = self.values.expr(loop.is_worth_sharing)
            threads = code.select(test, LlvmValue(threads, i64), constant(1, i64)).name
        code.call(
            "wb_parallel", "void", [f"ptr @{name}", f"ptr {frame}", start, stop, f"i64 {threads}"]
        )
        self.values.loaded = {}
        if module.function.checks or self.countdown:
            leave_if_reported(code, _word(code, "%context", 2, "i64"))
        if self.countdown and module.work([loop]) > STRIP:
            self.countdown.spend(min(module.work([loop]), BUDGET))
