import pytest

from tests.schedule.examples import EXAMPLES
from tests.schedule.reference import PAGE, name_of, page, prepared
from tests.support import check
from workbench.schedule.primitive import PRIMITIVES

ALL = {name_of(example): example for examples in EXAMPLES.values() for example in examples}
REFUSED = set(map(name_of, EXAMPLES["Refused on principle"]))


def test_every_primitive_has_an_example():
    assert set(ALL) == {each.name for each in PRIMITIVES.values()}


def test_the_page_is_current():
    is_current = PAGE.read_text(encoding="utf-8") == page()
    assert is_current, "Run: python -m tests.schedule.reference --update"


@pytest.mark.parametrize("name", [x for x in ALL if PRIMITIVES[x].action and x not in REFUSED])
def test_the_example_is_right(name):
    sch = prepared(ALL[name])
    before = sch.mod
    eval(ALL[name][-1], {"sch": sch})
    assert sch.mod != before
    check(sch, ALL[name][0], targets=("reference",))
