"""A lowered GPU program as CUDA C: one `extern "C"` function for each launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from workbench.analysis.intrinsics import Code, Intrinsic
from workbench.backends.c.expressions import VALUE_TYPES, Dialect, ExpressionPrinter, counter_type
from workbench.backends.c.names import Names, comment_text
from workbench.backends.cuda import fragments, prelude, warpgroups
from workbench.backends.cuda.atomics import atomic_update
from workbench.errors import BuildError
from workbench.ir.dtypes import f32
from workbench.ir.expr import TRUE, Buffer, Load
from workbench.lower.gpu import nodes
from workbench.lower.gpu.limits import STATIC_SHARED_BYTES
from workbench.lower.gpu.nodes import PANEL, WARP, Launch, Program, is_fragment
from workbench.lower.nodes import Invocation, Store

_WORDS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


class CudaDialect(Dialect):
    qualifier = prelude.QUALIFIER
    storage = "static __device__"
    infinity = "__int_as_float(0x7f800000)"
    nan = "__int_as_float(0x7fffffff)"


def function_names(program: Program) -> list[str]:
    """The name of the function for each of `program.launches`."""
    stem = Names()(program.name, f"{program.name}_kernel")
    count = len(program.launches)
    return [stem] if count == 1 else [f"{stem}_{n}" for n in range(count)]


def namespace_of(program: Program) -> str:
    return f"wb_{Names()(program.name, f'{program.name}_code')}"


def dynamic_shared_bytes(launch: Launch) -> int:
    """The shared memory that the host has to ask for when it launches."""
    return launch.shared_bytes if launch.shared_bytes > STATIC_SHARED_BYTES else 0


def emit_program(program: Program) -> str:
    """The source text.

    A function takes a pointer for each of its launch's buffers, 16-byte aligned, then its
    counters, the open sizes, and the status words if the program has checks.
    """
    emitter = _Emitter(program)
    names = function_names(program)
    functions = [emitter.function(*pair) for pair in zip(names, program.launches, strict=True)]
    device_only = (prelude.HALF if emitter.printer.uses_half else "") + "".join(emitter.needs)
    parts = [
        f"// {comment_text(program.name)}, for {program.arch}\n"
        f"{''.join(emitter.printer.includes)}"
        f"namespace {namespace_of(program)} {{\n",
        f"#ifdef __CUDACC__\n{device_only}#endif\n" if device_only else "",
        warpgroups.SWIZZLE if any(launch.swizzled for launch in program.launches) else "",
        (prelude.CHECKED if program.checks else "") + emitter.printer.helpers(),
        *functions,
        "}\n",
    ]
    return "\n".join(filter(None, parts))


def emit_trial(intrinsic: Intrinsic, code: Code) -> str:
    """A source text that calls the code of an intrinsic for a warp, to see whether it compiles."""
    printer, tiles = ExpressionPrinter(CudaDialect()), intrinsic.fragments
    name = printer.define(intrinsic, code, fragments.fragment_parameters(intrinsic))
    arguments = ", ".join(
        f"(({fragments.tile_type(tiles[x.name])}*)p[{n}])[threadIdx.x]"
        if x.name in tiles
        else f"({printer.storage_type(x.dtype)}*)p[{n}], stride"
        for n, x in enumerate(intrinsic.description.params)
    )
    types = dict.fromkeys(map(fragments.tile_definition, tiles.values()))
    entry = f"__global__ void wb_trial(void** p, int stride) {{ {name}({arguments}); }}\n"
    return "".join([*printer.includes, prelude.HALF, *types, printer.helpers(), entry])


def _indented(lines: Iterable[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]


def _guarded(test: str, lines: list[str]) -> list[str]:
    if not test:
        return lines
    return [f"if ({test}) {{", *_indented(lines), "}"]


class _SwizzlingPrinter(ExpressionPrinter):
    swizzled: frozenset[Buffer] = frozenset()

    def element(self, load: Load) -> str:
        if load.buffer not in self.swizzled:
            return super().element(load)
        # The pattern repeats every 8 rows, so whole repeats stay outside, where they are cheap.
        factors = dict(load.indices[0].terms)
        outer, inner = load.indices[0].partition(lambda x: factors[x] % (8 * PANEL) == 0)
        repeats = inner.constant - inner.constant % (8 * PANEL)
        place = f"wb_swizzle({self.index(inner - repeats)}) + {self.index(outer + repeats)}"
        return f"{self.buffer(load.buffer)}[{place}]"

    def tile(self, load: Load) -> str:
        """The address of a tile, as the hardware that undoes the swizzle takes it."""
        return f"&{super().element(load)}"


class _Emitter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.printer = _SwizzlingPrinter(CudaDialect(), Names(function_names(program)))
        self.printer.pitches = dict(program.pitches)
        #: The definitions from `prelude` that the code uses, in order.
        self.needs: dict[str, None] = {}
        self.lanes = 0
        self.tiles = nodes.TileSet()

    def function(self, name: str, launch: Launch) -> str:
        printer, geometry = self.printer, launch.geometry
        self.lanes = (1 << min(geometry.threads, WARP)) - 1
        self.tiles = launch.tiles
        written, printer.swizzled = launch.written, launch.swizzled
        # With `__restrict__`, the compiler may keep a value across a barrier that others change.
        has_barrier = any(isinstance(leaf, nodes.Barrier) for leaf in nodes.leaves(launch.body))
        params = [
            f"{'' if each in written else 'const '}{printer.storage_type(each.dtype)}* "
            f"{'' if has_barrier and each in written else '__restrict__ '}{printer.buffer(each)}"
            for each in launch.buffers
        ]
        params += [f"{counter_type(v)} {printer.variable(v)}" for v in launch.counters]
        params += [f"long long {printer.size(each)}" for each in self.program.sizes]
        params += ["unsigned long long* wb_status"] if self.program.checks else []
        lines = list(self._declarations(launch))
        places, rest = {}, "blockIdx.x"
        for axis, length in zip(geometry.block_variables, launch.open_grid, strict=False):
            count = f"(unsigned)({printer.index(length)})"
            places[axis], rest = f"{rest} % {count}", f"{rest} / {count}"
        for axis in geometry.variables.values():
            # The built-in indices are unsigned, which would spread through every address.
            short = f"{'block' if axis.name.startswith('b') else 'thread'}_{axis.name[-1]}"
            printer.names.fix(axis, printer.names(axis.name, short) if axis.extent > 1 else "0")
            if axis.extent > 1:
                lines.append(f"const int {printer.variable(axis)} = {places.get(axis, axis.name)};")
        lines += self.body(launch.body)
        sizes = [" x ".join(map(str, each)) for each in geometry]
        sizes[0] = "a row of" if launch.open_grid else sizes[0]
        header = [
            f"// Computes {comment_text(launch.name)}, on {sizes[0]} blocks of {sizes[1]} threads.",
            f'extern "C" __global__ void __launch_bounds__({geometry.threads}) {name}(',
            f"    {', '.join(params)}) {{",
        ]
        return "\n".join([*header, *_indented(lines), "}", ""])

    def _declarations(self, launch: Launch) -> Iterator[str]:
        printer, is_dynamic = self.printer, bool(dynamic_shared_bytes(launch))
        if is_dynamic:
            yield "extern __shared__ __align__(1024) unsigned char wb_shared[];"
        for buffer in launch.allocations:
            name, own = printer.buffer(buffer), printer.storage_type(buffer.dtype)
            size = max(buffer.size, 1)
            if is_fragment(buffer):
                tile = self.tiles.tile(buffer)
                self.needs = {fragments.tile_definition(tile): None} | self.needs
                yield f"{fragments.tile_type(tile)} {name}[{size}];"
            elif buffer.scope == "local":
                yield f"{'__align__(16) ' if size > 1 else ''}{own} {name}[{size}];"
            elif is_dynamic:
                offset = launch.shared_offsets[buffer]
                yield f"{own}* const {name} = ({own}*)(wb_shared + {offset});"
            else:
                alignment = 1024 if buffer in printer.swizzled else 32
                yield f"__shared__ __align__({alignment}) {own} {name}[{size}];"

    def body(self, body: Iterable[nodes.Step]) -> list[str]:
        return [line for step in body for line in self._step(step)]

    def _step(self, step: nodes.Step) -> list[str]:
        printer = self.printer
        match step:
            case nodes.Serial(variable, body, is_unrolled):
                name = printer.variable(variable)
                limits = f"{name} = {variable.start}; {name} < {printer.index(step.stop)}; ++{name}"
                failed = "*(volatile unsigned long long*)wb_status" if self.program.checks else ""
                loop = [
                    f"for ({counter_type(variable)} {limits}) {{",
                    *_indented([*printer.leaving(step.gates, failed), *self.body(body)]),
                    "}",
                ]
                return ["#pragma unroll", *loop] if is_unrolled else loop
            case nodes.When(guards, body):
                return _guarded(printer.test(guards), self.body(body))
            case nodes.Barrier(reason):
                publish = ["wb_publish_tiles();"] if printer.swizzled else []
                return [*publish, f"__syncthreads();  // {comment_text(reason)}"]
            case nodes.GroupPhase(phase, pending):
                return [f"wb_{phase}_products{f'<{pending}>' if phase == 'await' else ''}();"]
            case nodes.Commit():
                return ["wb_commit_copies();"]
            case nodes.Await(pending):
                return [f"wb_await_copies<{pending}>();"]
            case nodes.Shuffle(target, source, distance):
                own = VALUE_TYPES[source.dtype]
                moved = (
                    f"({own})__shfl_xor_sync({self.lanes:#x}u, {printer.value(source)}, {distance})"
                )
                return [f"{printer.element(target)} = {printer.as_stored(moved, source.dtype)};"]
            case Store():
                test = printer.test(step.guards, step.condition)
                if step.combiner:
                    return _guarded(test, [atomic_update(printer, step)])
                return _guarded(test, [printer.assignment(step.target, step.value)])
            case nodes.Copy():
                return _guarded(printer.test(step.guards), [self._copy(step)])
        return _guarded(printer.test(step.guards), [self._tile_instruction(step)])

    def _copy(self, copy: nodes.Copy) -> str:
        target, source = map(self.printer.element, (copy.target, copy.source))
        size = copy.count * copy.source.dtype.bytes
        present = "" if copy.present == TRUE else self.printer.value(copy.present)
        if copy.is_async:
            self.needs[prelude.ASYNC_COPIES] = None
            return f"wb_copy_async<{size}>(&{target}, &{source}{present and ', '}{present});"
        word = f"float{copy.count}" if copy.source.dtype is f32 else _WORDS[size]
        value = f"*(const {word}*)&{source}"
        zero = f"{word}{{}}" if size > 4 else "0"
        return f"*({word}*)&{target} = {f'{present} ? {value} : {zero}' if present else value};"

    def _own_instruction(self, step: nodes.TileStep, call: Invocation) -> str:
        """A call of the user's code for a warp."""
        printer, parameters = self.printer, fragments.fragment_parameters(call.intrinsic)
        places = {x.buffer: printer.element(x) for x in (*nodes.reads(step), *nodes.writes(step))}
        if isinstance(step, nodes.FragmentMove):
            places[step.memory.buffer] = f"&{printer.element(step.memory)}, {step.stride}"
        name = printer.define(call.intrinsic, call.code, parameters)
        return f"{name}({', '.join(places[each] for each in call.operands)});"

    def _tile_instruction(self, step: nodes.TileStep) -> str:
        element, tiles = self.printer.element, self.tiles
        if not isinstance(step, nodes.GroupMultiply) and step.call:
            return self._own_instruction(step, step.call)
        if tiles.modelled:
            raise BuildError(
                f"Cannot write {self.program.name} as CUDA: no tensor core does what "
                f"{tiles.modelled} does. Give CUDA code to it and to the intrinsics that fill, "
                'load and store its tiles, or use the target "emulator".'
            )
        if isinstance(step, nodes.FragmentFill):
            name = "wb_fill_tile"
            definition = fragments.fill_function(tiles.tile(step.fragment.buffer))
            args = [element(step.fragment), self.printer.value(step.value)]
        elif isinstance(step, nodes.FragmentMove):
            tile, space = tiles.tile(step.fragment.buffer), step.memory.buffer.scope
            name, definition = fragments.move_function(
                tile, tiles, space, step.is_store, step.is_column_major
            )
            args = [element(step.fragment), f"&{element(step.memory)}", str(step.stride)]
        elif isinstance(step, nodes.GroupMultiply):
            self.needs[warpgroups.GROUPS] = None
            name, definition = warpgroups.multiply_function(step.left.dtype, step.width)
            name += f"<{int(not step.right_is_column_major)}>"
            args = [*map(self.printer.tile, (step.total, step.left, step.right)), str(step.stride)]
        else:
            operands = step.total, step.left, step.right
            total, left, right = (tiles.tile(each.buffer) for each in operands)
            by_column = step.left_is_column_major, step.right_is_column_major
            name, definition = fragments.multiply_function(total, left, right, tiles, by_column)
            args = list(map(element, operands))
        self.needs[definition] = None
        return f"{name}({', '.join(args)});"
