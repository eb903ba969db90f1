import numba
import pytest

import symgraph as sg


@pytest.fixture(params=["numba", "interpreted"])
def mode(request, monkeypatch):
    """ "interpreted" is mode="numba" as NUMBA_DISABLE_JIT=1 runs it."""
    name = "numba" if request.param == "interpreted" else request.param
    monkeypatch.setattr(numba.config, "DISABLE_JIT", request.param == "interpreted")
    with sg.config.change_flags(mode=name):
        yield name
