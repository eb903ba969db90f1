import pytest

from symgraph.compile import lowering
from symgraph.graph.traversal import toposort
from tests.fuzz import checking, planted


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_with_numpy(seed):
    assert checking.search(seed, 200, shrinks=False) == 200


def test_the_programs_reach_every_lowering_rule(monkeypatch):
    ops = set()
    monkeypatch.setattr(
        checking.Case, "check", lambda case: ops.update(type(x.op) for x in toposort(case.results))
    )
    checking.search(0, 1000, shrinks=False)
    assert [
        kind for kind in [*lowering._RULES, *lowering.FAMILIES] if not any(issubclass(op, kind) for op in ops)
    ] == []


@pytest.mark.parametrize("name", planted.BUGS)
def test_each_bug_to_plant_still_has_its_place(name):
    path, right, _ = planted.BUGS[name]
    assert (planted.ROOT / path).read_text().count(right) == 1
