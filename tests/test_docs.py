import doctest
import re
from pathlib import Path

import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph import compat, distributed, manifold, nn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [x for x in PAGES if ">>>" in x.read_text()], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.name == "cuda.md":
        pytest.importorskip("numba_cuda")
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(page), module_relative=False, optionflags=doctest.ELLIPSIS)
    assert (failed, attempted > 0) == (0, True)


def test_the_docs_name_every_public_name():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    modules = sg, sg.gradient, sg.optimize, sg.providers, sg.sparse, T, T.fft, T.linalg, T.nnet, T.signal.pool
    modules += nn, distributed, compat, manifold
    public = {name for module in modules for name in module.__all__}
    assert public - words - set(T.constructors.__all__) == set()
