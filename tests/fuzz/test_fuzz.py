import pytest

from symgraph.compile import lowering
from symgraph.graph.traversal import toposort
from symgraph.ops.collective import AllReduce
from tests.fuzz import checking, planted


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_with_numpy(seed):
    assert checking.search(seed, 150, shrinks=False) == 150


def test_the_programs_reach_every_lowering_rule(monkeypatch):
    ops = set()
    monkeypatch.setattr(
        checking.Case, "check", lambda case: ops.update(type(x.op) for x in toposort(case.results))
    )
    checking.search(0, 1000, shrinks=False)
    kinds = {*lowering._RULES, *lowering.FAMILIES} - {AllReduce}  # that one needs other processes
    assert [kind for kind in kinds if not any(issubclass(op, kind) for op in ops)] == []


@pytest.mark.parametrize("name", planted.BUGS)
def test_each_bug_to_plant_still_has_its_place(name):
    path, right, _ = planted.BUGS[name]
    assert (planted.ROOT / path).read_text().count(right) == 1
