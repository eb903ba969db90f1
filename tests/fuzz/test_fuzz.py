import pytest

from tests.fuzz import planted
from tests.fuzz.checking import search


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_with_numpy(seed):
    assert search(seed, 200, shrinks=False) == 200


@pytest.mark.parametrize("name", planted.BUGS)
def test_each_bug_to_plant_still_has_its_place(name):
    path, right, _ = planted.BUGS[name]
    assert (planted.ROOT / path).read_text().count(right) == 1
