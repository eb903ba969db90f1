import importlib

import pytest

import symgraph as sg
from symgraph import compat


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """The hook, with `theano` not yet imported, and none of the user's own flags."""
    monkeypatch.delenv("THEANO_FLAGS", raising=False)
    monkeypatch.setenv("THEANORC", str(tmp_path / "theanorc"))
    with sg.config.change_flags():
        compat.install()
        yield
        compat.uninstall()


@pytest.fixture
def theano(installed):
    return importlib.import_module("theano")


@pytest.fixture
def T(theano):
    return theano.tensor
