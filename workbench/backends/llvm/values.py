"""Indices, expressions, loads and stores in LLVM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from workbench.backends.llvm import arithmetic, narrow_masks
from workbench.backends.llvm.builder import (
    Builder,
    LlvmValue,
    constant,
    constant_vector,
    scalar_type,
    suffix,
)
from workbench.backends.llvm.narrowing import narrowed
from workbench.ir.dtypes import DType, boolean, f32, f64, i32, i64, u8
from workbench.ir.expr import TRUE, Buffer, Call, Const, Expr, Holds, IndexValue, Load, walk
from workbench.ir.guards import Guards, proves
from workbench.ir.index import ZERO, Atom, Div, Index, Opaque, Size, Var
from workbench.lower.addresses import near_part, row_steps, true_address
from workbench.lower.nodes import Store
from workbench.target import Processor


def padded_width(lanes: int) -> int:
    """Vectors have a power of two of lanes, since LLVM takes other widths apart across loops."""
    return 1 << (lanes - 1).bit_length()


def stored_type(dtype: DType) -> DType:
    return u8 if dtype is boolean else dtype


class _Lifted(NamedTuple):
    """The code before a loop over `variable`, and the index arithmetic that is known there."""

    variable: Var
    lines: list[str]
    known: dict[object, Any]


class ValueEmitter:
    """Emits the statements of one function. A value that no lane changes stays a scalar."""

    def __init__(self, code: Builder, processor: Processor) -> None:
        self.code = code
        self.processor = processor
        self.pointers: dict[Buffer, str] = {}
        self.sizes: dict[Size, str] = {}
        self.pitches: dict[Buffer, tuple[Index, ...]] = {}
        #: Guards that hold here, from loop bounds and branches.
        self.facts: Guards = ()
        #: The buffers that only one thread sees.
        self.private: set[Buffer] = set()
        #: Loop variables, outermost first.
        self.variables: dict[Var, str] = {}
        #: Index arithmetic that dominates this point, and loads that no store has outdated.
        self.known: dict[object, Any] = {}
        self.loaded: dict[Buffer, dict[object, LlvmValue]] = {}
        self.lane: Var | None = None
        #: The lanes that are active, if not all of `lane`.
        self.mask: LlvmValue | None = None
        self.is_led = False
        self._lifted: _Lifted | None = None

    @property
    def width(self) -> int:
        return padded_width(self.lane.extent) if self.lane else 1

    def scoped(self, emit: Callable[[], Any]) -> Any:
        """Emit code that does not dominate what follows it."""
        known, self.loaded = self.known, {}
        self.known = dict(known)
        result = emit()
        self.known, self.loaded = known, {}
        return result

    def atom(self, atom: Atom) -> LlvmValue:
        if isinstance(atom, Var):
            if atom == self.lane:
                return constant_vector(range(self.width), i64)
            return LlvmValue(self.variables[atom], i64)
        if isinstance(atom, Opaque):
            return self.expr(atom.expr)
        if isinstance(atom, Size):
            if atom.parts:
                return arithmetic.apply(self.code, atom.name, [*map(self.index, atom.parts)])
            return LlvmValue(self.sizes[atom], i64)
        inner = self.index(atom.inner)
        if atom.inner.low >= 0:
            return self.code.with_constant(
                "udiv" if isinstance(atom, Div) else "urem", inner, atom.divisor
            )
        op = "floordiv" if isinstance(atom, Div) else "mod"
        return arithmetic.apply(self.code, op, [inner, constant(atom.divisor, i64)])

    def depth(self, atom: Atom) -> int:
        order = list(self.variables)
        return max(
            (order.index(v) if v in self.variables else len(order) for v in atom.variables),
            default=0,
        )

    def index(self, index: Index) -> LlvmValue:
        if not index.terms:
            return constant(index.constant, i64)
        key = index.terms, self.width if self.lane in index.variables else 1
        total: LlvmValue | None = self.known.get(key)
        if total is None:
            # Outer loops first, so that LLVM can lift the partial sums out of the inner ones.
            for atom, factor in sorted(index.terms, key=lambda term: self.depth(term[0])):
                term = self.atom(atom)
                term = term if factor == 1 else self.code.with_constant("mul", term, factor)
                total = term if total is None else self.code.binary("add", total, term)
            if index.is_affine:
                self.known[key] = total
        assert total is not None
        return self.code.with_constant("add", total, index.constant) if index.constant else total

    def narrow_index(self, index: Index) -> LlvmValue:
        """An index, in 32-bit lanes where it fits, since those match the lanes of the data."""
        lane = self.lane
        stride = index.stride(lane) if lane else None
        if (
            not (lane and stride)
            or max(-index.low, index.high) + abs(stride) * self.width >= 1 << 31
        ):
            return self.index(index)
        base = arithmetic.cast(self.code, self.index(index - Index.of(lane) * stride), i32)
        return self.code.binary(
            "add", base, constant_vector([n * stride for n in range(self.width)], i32)
        )

    def holds(self, guards: tuple[Index, ...]) -> LlvmValue:
        tests = [
            self.code.with_constant("icmp sge", self.narrow_index(guard), 0) for guard in guards
        ]
        for test in tests[1:]:
            tests[0] = self.code.binary("and", tests[0], test)
        return tests[0]

    def active(self) -> LlvmValue:
        """The lanes that may touch memory."""
        assert self.lane is not None
        real = constant_vector([n < self.lane.extent for n in range(self.width)], boolean)
        if self.mask is None:
            return real
        return (
            self.mask
            if self.lane.extent == self.width
            else self.code.binary("and", self.mask, real)
        )

    def masked(self, condition: LlvmValue, emit: Callable[[], Any], is_led: bool = False) -> Any:
        outer, was_led, self.is_led = self.mask, self.is_led, is_led
        condition = self.code.splat(condition, self.width)
        self.mask = condition if outer is None else self.code.binary("and", outer, condition)
        result = emit()
        self.mask, self.is_led = outer, was_led
        return result

    def expr(self, value: Expr) -> LlvmValue:
        if isinstance(value, Load):
            return self.load(value)
        if isinstance(value, Const):
            return constant(value.value, value.dtype)
        if isinstance(value, IndexValue):
            return self.index(value.index)
        if isinstance(value, Holds):
            return self.holds((value.guard,))
        assert isinstance(value, Call)
        first = value.args[0]
        if value.op == "cast":
            inner = (
                self.narrow_index(first.index)
                if isinstance(first, IndexValue)
                else self.expr(narrowed(first) or first)
            )
            is_wide = inner.width > 1 and inner.dtype in (f32, f64) and value.dtype is i64
            if is_wide and {"avx", "avx512f"} & set(self.processor.features) == {"avx"}:
                return arithmetic.by_way_of_i32(self.code, inner)
            return arithmetic.cast(self.code, inner, value.dtype)
        if value.op == "select":
            return self.choice(*value.args)
        if value.op in ("and", "or"):
            decided = Const(str(int(value.op == "or")), boolean)
            arms = (value.args[1], decided) if value.op == "and" else (decided, value.args[1])
            return self.choice(first, *arms)
        if value.op == "checked":
            return self.checked(value)
        if value.op in ("add", "sub") and value.dtype.is_float and value.dtype.bits > 16:
            if fused := self.multiply_add(value):
                return fused
        return arithmetic.apply(self.code, value.op, [self.expr(arg) for arg in value.args])

    def multiply_add(self, value: Call) -> LlvmValue | None:
        for position in (1, 0):
            product, addend = value.args[position], value.args[1 - position]
            # A scalar sum waits for its last step, and a plain add is over sooner than a fused one.
            is_chain = isinstance(addend, Load) and addend.buffer.scope == "register"
            if isinstance(product, Call) and product.op == "mul" and (self.lane or not is_chain):
                parts = [*map(self.expr, product.args), self.expr(addend)]
                if value.op == "sub":
                    negated = 0 if position else 2
                    parts[negated] = arithmetic.apply(self.code, "neg", [parts[negated]])
                return self.code.intrinsic("fmuladd", *parts)
        return None

    def choice(self, condition: Expr, then: Expr, otherwise: Expr) -> LlvmValue:
        """A lazy conditional. An arm is evaluated anyway only if that can do no harm."""
        code = self.code
        test = self.expr(condition)
        if _is_harmless(then) and _is_harmless(otherwise):
            return code.select(test, self.expr(then), self.expr(otherwise))
        if test.width > 1:
            chosen = self.masked(test, lambda: self.expr(then))
            other = self.masked(code.with_constant("xor", test, 1), lambda: self.expr(otherwise))
            return code.select(test, chosen, other)
        labels = [code.fresh(name) for name in ("then", "else", "join")]
        code.branch(code.frozen(test), *labels[:2])
        incoming = []
        for label, arm in zip(labels, (then, otherwise), strict=False):
            code.start(label)
            result: LlvmValue = self.scoped(lambda arm=arm: code.splat(self.expr(arm), self.width))  # type: ignore[misc]
            incoming.append(f"[{result.name}, %{code.block}]")
            code.jump(labels[2])
        code.start(labels[2])
        return result._replace(name=code.let(f"phi {result.type} {', '.join(incoming)}"))

    def checked(self, value: Call) -> LlvmValue:
        """An index, after a test that leaves the function if it is out of range."""
        code = self.code
        index = code.frozen(self.expr(value.args[0]))
        if self.mask is not None:
            index = code.splat(index, self.width)
        bad = code.binary("icmp uge", index, self.expr(value.args[1]))
        if is_vector := bad.width > 1:
            bad = code.binary("and", bad, self.active())
        fail, proceed = code.fresh("fail"), code.fresh("checked")
        code.branch(code.any_lane(bad) if is_vector else bad, fail, proceed)
        code.start(fail)
        culprit = code.lane(index, code.lowest_bit(code.lane_bits(bad))) if is_vector else index
        code.do(f"call void @report(ptr %context, {self.expr(value.args[2])}, {culprit})")
        code.do("ret void")
        code.start(proceed)
        return index

    @contextmanager
    def lifting(self, variable: Var) -> Iterator[None]:
        """Around an innermost loop: put before it the parts of addresses that it never changes."""
        position, self._lifted = len(self.code.lines), _Lifted(variable, [], dict(self.known))
        yield
        self.code.lines[position:position], self._lifted = self._lifted.lines, None

    @contextmanager
    def placed_for(self, index: Index) -> Iterator[None]:
        """Emit before the loop that is `lifting`, if an index stays the same throughout it."""
        code, lifted, inside = self.code, self._lifted, (self.code.lines, self.known)
        if lifted and index.is_affine and lifted.variable not in index.variables:
            code.lines, self.known = lifted.lines, lifted.known
        yield
        code.lines, self.known = inside

    def steps_to(self, index: Index) -> list[Index]:
        """An address as a sum. In a loop that is `lifting`, each part is one that others can share.

        Those are what the loop never changes, what it does, and some rows further on.
        """
        parts = [index]
        if (lifted := self._lifted) and index.is_affine:
            rows = Index.of(index.constant)
            moving, steady = (index - rows).partition(lambda x: lifted.variable in x.variables)
            parts = [steady, moving, *map(Index.of, row_steps(index.constant))]
        return [each for each in parts if each != ZERO]

    def moved(self, pointer: str, buffer: Buffer, step: Index) -> str:
        pitches, dtype = self.pitches.get(buffer, ()), stored_type(buffer.dtype)
        if self._lifted and step.is_affine:
            # In bytes, or LLVM would scale it where it is used.
            with self.placed_for(step):
                if (key := (step, pitches, dtype.bytes)) not in self.known:
                    self.known[key] = self.index(true_address(step, pitches) * dtype.bytes)
                offset, dtype = self.known[key], u8
        else:
            offset = self.code.lane(self.index(true_address(step, pitches)), 0)
        return self.code.let(f"getelementptr {scalar_type(dtype)}, ptr {pointer}, {offset}")

    def address(self, buffer: Buffer, index: Index) -> str:
        """The pointer to an element whose index no lane changes."""
        element = scalar_type(stored_type(buffer.dtype))
        near = near_part(index.constant)
        pointer, reached = self.pointers[buffer], ZERO
        for step in self.steps_to(index - near):
            reached += step
            with self.placed_for(reached):
                if (known := self.known.get((buffer, reached))) is None:
                    known = self.moved(pointer, buffer, step)
                    if index.is_affine:
                        self.known[buffer, reached] = known
            pointer = known
        return (
            self.code.let(f"getelementptr {element}, ptr {pointer}, i64 {near}")
            if near
            else pointer
        )

    def addresses(self, buffer: Buffer, index: Index) -> str:
        element = scalar_type(stored_type(buffer.dtype))
        index = true_address(index, self.pitches.get(buffer, ()))
        offsets = self.code.splat(self.narrow_index(index), self.width)
        pointers = self.code.let(f"getelementptr {element}, ptr {self.pointers[buffer]}, {offsets}")
        return f"<{self.width} x ptr> align {buffer.dtype.bytes} {pointers}"

    def is_inside(self, buffer: Buffer, index: Index) -> bool:
        """Whether an element exists in every lane, going by the tests that enclose this point."""
        limits = index, buffer.size - 1 - index
        return index.is_affine and all(proves(self.facts, guard) for guard in limits)

    def stride(self, index: Index) -> int | None:
        """How far apart the lanes' elements are, if that is fixed and safe to rely on."""
        if self.lane is None:
            return 0
        # Under a mask, a checked index is checked only if some lane is active.
        return index.stride(self.lane) if self.mask is None or index.is_affine else None

    def load(self, load: Load) -> LlvmValue:
        buffer, (index,) = load.buffer, load.indices
        key = index, self.lane if self.lane in index.variables else None
        if (known := self.loaded.get(buffer, {}).get(key)) is not None:
            return known
        if buffer.scope == "register":
            whole = LlvmValue("", buffer.dtype, self.width)
            return whole._replace(
                name=self.code.let(f"load {whole.type}, ptr {self.pointers[buffer]}")
            )
        value = arithmetic.cast(self.code, self.read(buffer, index), buffer.dtype)
        if self.mask is None and index.is_affine:
            self.loaded.setdefault(buffer, {})[key] = value
        return value

    def read_run(self, buffer: Buffer, index: Index, count: int = 1) -> LlvmValue:
        run = LlvmValue("", stored_type(buffer.dtype), count)
        pointer = self.address(buffer, index)
        return run._replace(
            name=self.code.let(f"load {run.type}, ptr {pointer}, align {buffer.dtype.bytes}")
        )

    def read(self, buffer: Buffer, index: Index) -> LlvmValue:
        code, lane, width = self.code, self.lane, self.width
        stride = self.stride(index)
        is_free = self.mask is None or self.is_inside(buffer, index)
        if stride == 0 and (is_free or self.is_led):
            return self.read_run(buffer, index)
        if stride == 0:
            # If no lane wants the element, it may not exist, and any other will do.
            wanted, own = code.any_lane(self.active()), self.address(buffer, index)
            pointer = code.let(f"select {wanted}, ptr {own}, ptr %context")
            one = LlvmValue("", stored_type(buffer.dtype))
            return one._replace(name=code.let(f"load {one.type}, ptr {pointer}"))
        assert lane is not None
        result = LlvmValue("zeroinitializer", stored_type(buffer.dtype), width)
        kind = suffix(result.dtype, width)
        base = index - Index.of(lane) * (stride or 0)
        if stride == 1 and not is_free and narrow_masks.lacks_masks(self.processor, buffer.dtype):
            return narrow_masks.load(code, self.address(buffer, base), self.active(), result)
        has_masked_loads = "avx" in self.processor.features and buffer.dtype.bytes >= 4
        if stride == 1 and (not is_free or (lane.extent < width and has_masked_loads)):
            pointer = f"ptr align {buffer.dtype.bytes} {self.address(buffer, base)}"
            name = code.call(
                f"llvm.masked.load.{kind}.p0", result.type, [pointer, self.active(), result]
            )
            return result._replace(name=name)
        if stride in (2, 3, 4) and is_free and lane.extent == width:
            # LLVM takes a run of odd length apart, and neighbours can share whole registers.
            skipped = base.constant % stride
            first = index - skipped
            if self.is_inside(buffer, first) and self.is_inside(buffer, first + stride - 1):
                run = self.read_run(buffer, base - skipped, stride * width)
                return code.shuffle(run, run, range(skipped, stride * width, stride))
        if stride and is_free and abs(stride) <= 4:
            reach = (lane.extent - 1) * stride
            run = self.read_run(buffer, base + min(reach, 0), abs(reach) + 1)
            if stride == 1 and lane.extent == width:
                return run
            picks = [
                n * stride - min(reach, 0) if n < lane.extent else run.width for n in range(width)
            ]
            return code.shuffle(run, run._replace(name="zeroinitializer"), picks)
        if is_free and (stride or index.is_affine):
            places = [index.substitute({lane: Index.of(n)}) for n in range(lane.extent)]
            return code.gathered([self.read_run(buffer, place) for place in places], width)
        arguments = [self.addresses(buffer, index), self.active(), result]
        return result._replace(
            name=code.call(f"llvm.masked.gather.{kind}.v{width}p0", result.type, arguments)
        )

    def store(self, store: Store) -> None:
        self.lane = store.lane
        if store.guards:
            self.masked(
                self.holds(store.guards), lambda: self.conditional_store(store), store.is_led
            )
        else:
            self.conditional_store(store)
        self.lane = None
        self.loaded.pop(store.buffer, None)

    def conditional_store(self, store: Store) -> None:
        if store.condition == TRUE:
            self.write(store)
            return
        test = self.expr(store.condition)
        if test.width > 1:
            self.masked(test, lambda: self.write(store))
            return
        then, join = self.code.fresh("then"), self.code.fresh("join")
        self.code.branch(self.code.frozen(test), then, join)
        self.code.start(then)
        self.scoped(lambda: self.write(store))
        self.code.jump(join)
        self.code.start(join)

    def is_own(self, store: Store) -> bool:
        """Whether no other thread touches the elements that a store's mask passes over.

        A condition on the data alone might hold in any lane, so legality has granted them all.
        """
        is_cut = store.guards or any(isinstance(part, Holds) for part in walk(store.condition))
        return store.buffer in self.private or not is_cut

    def write(self, store: Store) -> None:
        code, lane, buffer = self.code, self.lane, store.buffer
        value = code.splat(self.expr(store.value), self.width)
        if buffer.scope == "register":
            if self.mask is not None and store.condition != TRUE:
                value = code.select(self.mask, value, self.load(store.target))
            code.do(f"store {value}, ptr {self.pointers[buffer]}")
            return
        if self.mask is not None and self.is_own(store) and self.is_inside(buffer, store.index):
            if lane is not None and store.index.stride(lane) == 1:
                # No other thread sees it, so a blend will do, and that can stay in a register.
                mask, self.mask = self.mask, None
                value = code.select(mask, value, self.load(store.target))
                self.write_value(store, value)
                self.mask = mask
                return
        self.write_value(store, value)

    def write_value(self, store: Store, value: LlvmValue) -> None:
        code, lane, buffer = self.code, self.lane, store.buffer
        value = arithmetic.cast(code, value, stored_type(buffer.dtype))
        align = f"align {buffer.dtype.bytes}"
        if lane is None:
            code.do(f"store {value}, ptr {self.address(buffer, store.index)}, {align}")
            return
        stride, kind = self.stride(store.index), suffix(value.dtype, value.width)
        base = store.index - Index.of(lane) * (stride or 0)
        # Masked stores are slow on some AVX2 processors, where a few narrow ones do better.
        is_narrow = lane.extent < value.width and "avx512f" not in self.processor.features
        lacks_masks = narrow_masks.lacks_masks(self.processor, buffer.dtype)
        if stride == 1 and self.mask is None and (lane.extent == value.width or is_narrow):
            value = code.shuffle(value, value, range(lane.extent)) if is_narrow else value
            code.do(f"store {value}, ptr {self.address(buffer, base)}, {align}")
        elif stride == 1 and self.mask is not None and lacks_masks:
            narrow_masks.store(code, self.address(buffer, base), self.active(), value)
        elif stride == 1:
            pointer = f"ptr {align} {self.address(buffer, base)}"
            code.call(f"llvm.masked.store.{kind}.p0", "void", [value, pointer, self.active()])
        elif self.mask is None and store.index.is_affine:
            for n in range(lane.extent):
                place = store.index.substitute({lane: Index.of(n)})
                code.do(f"store {code.lane(value, n)}, ptr {self.address(buffer, place)}, {align}")
        else:
            arguments = [value, self.addresses(buffer, store.index), self.active()]
            code.call(f"llvm.masked.scatter.{kind}.v{value.width}p0", "void", arguments)


def _is_inside(buffer: Buffer, index: Index) -> bool:
    return index.is_affine and index.low >= 0 and index.high < buffer.size


def _is_harmless(value: Expr) -> bool:
    """Whether an expression can be evaluated where it was not asked for."""
    return all(
        _is_inside(part.buffer, part.indices[0])
        if isinstance(part, Load)
        else not (isinstance(part, Call) and part.op == "checked")
        for part in walk(value)
    )
