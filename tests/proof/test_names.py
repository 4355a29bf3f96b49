"""No verdict rests on a name, or on what has been imported."""

import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest

import workbench as wb
from tests.proof.kernels import RandomKernel
from tests.proof.steps import Drawing, draw_primitive
from tests.support import kernel
from workbench.analysis.verify import verify_input
from workbench.ir.expr import Load
from workbench.ir.index import Index
from workbench.ir.program import Loop, statements
from workbench.ir.tree import fresh_name, splice
from workbench.schedule.primitive import PRIMITIVES

#: Names that steps make, that sort against the order of the loops, or that isl has a use for.
NAMES = """T T_out T_local T_global T_rf T_pad T_pad_1 T_packed T_local_load T_init T_update ax0 ax1
v0 v1 vi i i_0 i_1 j_0 z u e0 a0 mod floor_ root ü""".split()
BLOCK_NAMES = [*NAMES, "too intricate to follow", "a b", "{0}"]


def renamed(original, rng):
    taken = set()

    def pick(names, taken):
        taken.add(name := fresh_name(rng.choice(names), taken))
        return name

    buffers = {old: replace(old, name=pick(NAMES, taken)) for old in original.buffers}
    blocks = set()

    def rename(statement, loops):
        if isinstance(statement, Loop):
            outer = {index.as_var.name for index in loops.values()}
            variable = statement.var._replace(name=pick(NAMES, taken | outer))
            inner = {**loops, statement.var: Index.of(variable)}
            return replace(
                statement, var=variable, body=tuple(rename(x, inner) for x in statement.body)
            )
        own = set(taken)
        new = {v: v._replace(name=pick(NAMES, own)) for v in statement.iterators}
        block = statement.substitute_loops(loops)
        block = block.map_accesses(lambda load: Load(buffers[load.buffer], load.indices))
        return replace(
            block.substitute_iterators({v: Index.of(each) for v, each in new.items()}),
            name=pick(BLOCK_NAMES, blocks),
            iterators=tuple(new.values()),
            reduced=tuple(new[v] for v in block.reduced),
        )

    body = tuple(rename(statement, {}) for statement in original.body)
    return replace(original, params=tuple(map(buffers.get, original.params)), body=body)


def outcome(subject, name, arguments):
    sch = wb.Schedule(subject)
    try:
        sch.apply(name, arguments)
    except wb.ScheduleError as refusal:
        return subject, ("refused", refusal.is_certain)
    (result,) = sch.mod.kernels
    assert len({block.name for block in result.blocks}) == len(result.blocks)
    assert len({buffer.name for buffer in result.buffers}) == len(result.buffers)
    return result, [isinstance(each, Loop) and each.extent for each in statements(result.body)]


@pytest.mark.parametrize("number", range(40))
def test_renaming_changes_no_verdict(number):
    rng = Random(number)
    original = kernel(RandomKernel(rng).text)
    for _ in range(25):
        if not 0 < len(original.blocks) <= 8:
            break
        twin, name = renamed(original, rng), draw_primitive(rng, original)
        # Without one of its blocks, a kernel often reads what nothing wrote.
        dropped = rng.choice(original.blocks)
        first, second = (verify_input(splice(each, dropped, [])) for each in (original, twin))
        assert (first is None) == (second is None)
        try:
            arguments = Drawing(rng, original, PRIMITIVES[name]).arguments()
        except wb.ScheduleError:
            continue
        names = {a.name: b.name for a, b in zip(original.buffers, twin.buffers, strict=True)}
        # Loops and blocks keep their ids, so they serve as handles in both.
        theirs = {k: names.get(x, x) if isinstance(x, str) else x for k, x in arguments.items()}
        result, verdict = outcome(original, name, arguments)
        assert outcome(twin, name, theirs)[1] == verdict, f"{name}\n{original}\n{twin}"
        original = result


def test_a_verdict_does_not_wait_for_an_import():
    program = '''
import workbench as wb
try:
    wb.parse("""
def scatter(I: i32[32], H: f32[4]):
    for i in thread_binding(32, thread="threadIdx.x"):
        H[I[i]] = f32(i)
""")
except wb.ParseError as error:
    print(error)
'''
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "depend" in run.stdout and "threadIdx.x" in run.stdout
