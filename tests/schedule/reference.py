"""Write the reference part of docs/primitives.md: python -m tests.schedule.reference --update"""

import argparse
import inspect
from pathlib import Path

import workbench as wb
from tests.schedule.examples import EXAMPLES
from workbench.ir.printer import listing
from workbench.schedule import primitives as _registered  # noqa: F401
from workbench.schedule.primitive import PRIMITIVES

PAGE = Path(__file__).parents[2] / "docs" / "primitives.md"
MARK = "<!-- The rest is written by: python -m tests.schedule.reference --update -->\n"


def name_of(example):
    return example[-1].removeprefix("sch.").partition("(")[0]


def prepared(example):
    sch = wb.Schedule(wb.parse(example[0]), seed=0)
    for line in example[1:-1]:
        eval(line, {"sch": sch})
    return sch


def _text(sch, exact=False):
    return "\n".join(str(line)[4:] for line in listing(sch.mod.kernels[0], exact)[2:])


def _shown(example):
    sch, call = prepared(example), example[-1]
    before = sch.copy()
    try:
        result = eval(call, {"sch": sch})
    except wb.ScheduleError as error:
        return f"{call}\n# {error.summary}"
    if sch.mod == before.mod:
        return call if result is None else f"{call}  # {result!r}"
    exact = _text(before) == _text(sch)
    steps = f"{call}{'' if result is None else f'  # {result!r}'}"
    return f"# before\n{_text(before, exact)}\n\n{steps}\n\n# after\n{_text(sch, exact)}"


def _signature(name):
    parameters = PRIMITIVES[name].signature.parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def reference():
    parts = ["| Family | Primitives |\n|---|---|"]
    for family, examples in EXAMPLES.items():
        links = ", ".join(f"[`{name}`](#{name})" for name in map(name_of, examples))
        parts[0] += f"\n| {family} | {links} |"
        parts.append(f"## {family}")
        for example in examples:
            name = name_of(example)
            parts += [f"### {name}", f"`{name}{_signature(name)}`"]
            parts += [inspect.getdoc(PRIMITIVES[name].function), f"```py\n{_shown(example)}\n```"]
    return "\n" + "\n\n".join(parts) + "\n"


def page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + reference()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="write the page, not print it")
    if parser.parse_args().update:
        PAGE.write_text(page(), encoding="utf-8")
    else:
        print(page())
