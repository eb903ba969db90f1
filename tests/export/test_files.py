"""What `export` writes and refuses, from Python and from the command line. These need no C compiler."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph.cli import main
from symgraph_codegen import target
from symgraph_codegen.backends.llvm.standalone.files import Exported
from symgraph_codegen.backends.llvm.standalone.platforms import platform_for
from tests.export.calling import Library, needs_linker

x = T.dvector("x")


def doubling(**options):
    return sg.function([sg.In(x, symbolic_axes=[0])], 2 * x, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("cpu", "system", "start"),
    [
        ("aarch64", "linux", b"\x7fELF"),
        ("x86-64", "windows", struct.pack("<H", 0x8664)),
        ("aarch64", "windows", struct.pack("<H", 0xAA64)),
        ("apple-m1", "macos", struct.pack("<II", 0xFEEDFACF, 0x0100000C)),
        ("x86-64", "macos", struct.pack("<II", 0xFEEDFACF, 0x01000007)),
    ],
)
def test_the_object_has_the_systems_format_and_the_weights_once(tmp_path, cpu, system, start):
    weights, constant = np.random.default_rng(0).normal(size=(2, 5000))
    w = sg.shared(weights)
    f = sg.function([x], updates={w: w + x * constant})
    files = sg.export(f, tmp_path / "a/b/f", [1.0], cpu=cpu, system=system, library=False)
    code = files.object.read_bytes()
    assert code.startswith(start)
    assert code.count(weights.tobytes()) == code.count(constant.tobytes()) == 1
    assert files.header.stat().st_size < 4000
    assert (w.get_value() == weights).all()
    assert sorted(contents(tmp_path / "a/b")) == ["f.h", "f.o"]


def test_the_default_is_for_any_processor_of_the_last_ten_years():
    assert [x.target.vector_bytes for x in platform_for("x86-64", None, False).levels] == [64, 32, 16]


def test_an_op_that_needs_python_or_scipy_is_refused_with_its_line(tmp_path):
    @sg.array_op
    def backwards(values):
        return values[::-1]

    cases = {
        "backwards.*Python.*scan": sg.scan(lambda y: backwards(y), outputs_info=x, n_steps=2)[0],
        "Print.*Python.*seen": sg.Print("seen")(x),
        r"Jv.*SciPy.*T\.jv": T.jv(2.5, x),
    }
    for words, output in cases.items():
        with pytest.raises(NotImplementedError, match=f"(?s)cannot export {words}"):
            sg.export(sg.function([x], output), tmp_path / "f", [1.0])
    assert contents(tmp_path) == {}


def test_bad_requests_are_refused(tmp_path):
    f, log, path = doubling(), sg.shared(np.zeros(0), "log"), tmp_path / "f"
    masked, growing = sg.function([x], x[x > 0]), sg.function([x], updates={log: T.concatenate([log, x])})
    cases = [
        ("names the C function", f, tmp_path / "my-model", {}),
        ("has a meaning in C", f, tmp_path / "sin", {}),
        ("has a meaning in C", f, tmp_path / "class", {}),
        ("has a meaning in C", f, tmp_path / "calloc", {}),
        ("cpu must be one of", f, path, {"cpu": "z80"}),
        ("system must be one of", f, path, {"system": "dos"}),
        ("spare_bytes", f, path, {"spare_bytes": -1}),
        ("change the shape of log", growing, path, {}),
        ("has the key 1", masked, path, {"bounds": {1: 5}}),
        ("cannot have the bound -1", masked, path, {"bounds": {0: -1}}),
        ("must follow from the shapes", masked, path, {"bounds": {0: (x > 0).sum()}}),
        ("1 != 3", sg.function([x], x @ np.ones(3)), path, {}),
    ]
    for words, function, where, options in cases:
        with pytest.raises(ValueError, match=words):
            sg.export(function, where, [1.0], **options)
    with pytest.raises(TypeError, match="has no value"):
        sg.export(f, path)
    with pytest.raises(TypeError, match="bounds maps"):
        sg.export(masked, path, [1.0], bounds=5)
    assert contents(tmp_path) == {}


@needs_linker
def test_a_failed_export_leaves_the_earlier_files(tmp_path, monkeypatch):
    sg.export(doubling(), tmp_path / "f", [1.0], cpu="native")
    before, other = contents(tmp_path), sg.function([x], x + 1)
    for compiler in ["false", str(tmp_path / "missing")]:
        monkeypatch.setenv("CC", compiler)
        with pytest.raises(RuntimeError, match="library=False"):
            sg.export(other, tmp_path / "f", [1.0], cpu="native")
        assert contents(tmp_path) == before


def test_with_no_linker_no_stale_library_stays(tmp_path, monkeypatch):
    sg.export(doubling(), tmp_path / "f", [1.0], cpu="native")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert sg.export(sg.function([x], x + 1), tmp_path / "f", [1.0], cpu="native").library is None
    assert sorted(contents(tmp_path)) == ["f.h", "f.o"]


@needs_linker
def test_the_command_line(tmp_path, capsys):
    A, k, stored = T.fmatrix("A"), T.lscalar("k"), tmp_path / "f.pickle"
    f = sg.function([sg.In(A, symbolic_axes=[0]), k, x], (A @ x)[A[:, 0] > k], mode="numpy")
    stored.write_bytes(pickle.dumps(f))
    np.save(tmp_path / "x.npy", np.ones(2))
    (tmp_path / "empty.npy").touch()
    command = ["export", str(stored), str(tmp_path / "picked"), "4x2", "1", str(tmp_path / "x.npy")]
    for arguments, words in [
        (command, "bounds"),
        ([*command[:3], "four"], "neither a shape"),
        ([*command[:3], str(tmp_path / "empty.npy")], "as an array"),
        (["export", command[-1], "f"], "as a pickle"),
    ]:
        with pytest.raises(SystemExit, match=words):
            main(arguments)
    main([*command, "--bound", "0=5", "--cpu", "native"])
    picked = Library(Exported(*map(Path, capsys.readouterr().out.splitlines())))
    assert picked([[1, 2], [3, 4], [5, 6]], 2, [1, 10])[0].tolist() == [43, 65]


def test_exported_code_is_planned_for_the_processor_that_the_jit_plans_for(monkeypatch):
    """Another plan could add in another order, and so give other bits."""
    zen = target.Target("x86_64-unknown-linux-gnu", "znver3", "+avx2,+fma")
    monkeypatch.setattr(target, "host", lambda: zen)
    (level,) = platform_for("native", None, False).levels
    assert level.target.processor == zen.processor
