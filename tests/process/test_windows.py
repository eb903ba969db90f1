"""What Windows does differently: open files are locked, permissions are lists, and text has a code page."""

import ctypes
import re
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from llvmlite import binding

import symgraph.tensor as T
from symgraph import nn
from symgraph.nn import files
from symgraph_codegen.backends.llvm import jit
from symgraph_codegen.backends.llvm.routines import routines_module
from symgraph_codegen.runtime import cache
from symgraph_codegen.runtime.lock import compiling
from symgraph_codegen.target import WINDOWS_JIT, Target
from tests.helpers import compiled
from tests.nn import custom
from tests.platforms import needs_windows
from tests.process.programs import python

_GENERIC_READ, _SHARE_READ, _OPEN_EXISTING = 0x80000000, 1, 3
_SHT_RELA, _R_X86_64_64 = 4, 1


@contextmanager
def shown_in_another_program(path):
    """As a spreadsheet holds a file: others may read it, but not write, replace or delete it."""
    import _winapi

    handle = _winapi.CreateFile(str(path), _GENERIC_READ, _SHARE_READ, 0, _OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        _winapi.CloseHandle(handle)


def relocation_types(elf):
    (start,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [struct.unpack_from("<IIQQQQ", elf, start + 64 * n) for n in range(count)]
    tables = [elf[offset : offset + size] for _, kind, _, _, offset, size in sections if kind == _SHT_RELA]
    return {kind for table in tables for _, kind, _, _ in struct.iter_unpack("<QIIq", table)}


@pytest.mark.parametrize(
    ("cpu", "features"), [("x86-64", "+sse2"), ("skylake-avx512", "+avx512bw,+avx512vl")]
)
def test_code_for_windows_holds_whole_addresses_and_follows_its_convention(cpu, features):
    """Any machine can generate it. An address of 32 bits would work until the sections landed far apart."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    windows, x = Target(f"x86_64-pc-windows-msvc{WINDOWS_JIT}", cpu, features), np.ones((64, 64))
    (f := compiled(lambda x: T.floor(T.sin(x @ x)).sum(), x))(x)
    compilation = f._program.variants[-1].compilation
    with compiling(compilation.interned):
        module = replace(compilation, target=windows).code
        assert relocation_types(jit.Translation(str(module), windows).result()) == {_R_X86_64_64}
    name = next(name for name in module.imports if name.startswith("matmul."))
    microkernel = jit.assembly(str(routines_module((name,), windows)), windows)
    assert "__chkstk" in microkernel  # its panel is larger than a page of the stack
    assert re.search(r"mov[au]p[sd]\s+%xmm6, .*\(%r[bs]p\)", microkernel)  # a callee saves xmm6 to xmm15


@needs_windows
def test_training_goes_on_while_its_files_are_open_and_then_catches_up(tmp_path):
    def hold_or_release(trainer):
        if trainer.step == 4:
            for path in [tmp_path / "log.csv", tmp_path / "loss.png", *tmp_path.glob("checkpoints/*")]:
                held.enter_context(shown_in_another_program(path))
        elif trainer.step == 16:
            held.close()

    trainer = nn.Trainer(custom.net(), run_dir=tmp_path, mode="numpy", progress=False)
    with ExitStack() as held, pytest.warns(UserWarning, match="while another program has it open"):
        trainer.fit(custom.X, custom.Y, 6, 8, callbacks=nn.Callback(hold_or_release, steps=1))
    rows = (tmp_path / "log.csv").read_bytes().decode().split("\n")[1:-1]
    assert [row.split(",")[1] for row in rows] == list("123456")
    assert not any(row.endswith("\r") for row in rows)
    assert tmp_path / "checkpoints/step-00000003.safetensors" not in tmp_path.glob("checkpoints/*")


@needs_windows
def test_saving_waits_for_a_reader_and_never_loses_the_old_file(tmp_path, monkeypatch):
    nn.Dense(2, 2).save(path := tmp_path / "net")
    with open(path, "rb") as reader:
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(files, "_PATIENCE", 0.1)
            nn.Dense(3, 3).save(path)
        assert (nn.load(path).inputs, list(tmp_path.iterdir())) == (2, [path])
        threading.Timer(0.3, reader.close).start()
        nn.Dense(4, 4).save(path)
    assert nn.load(path).inputs == 4


@needs_windows
def test_saving_over_a_file_keeps_its_access_control_list(tmp_path):
    security = ctypes.WinDLL("advapi32")

    def access_list():
        descriptor = ctypes.create_string_buffer(4096)
        assert security.GetFileSecurityW(str(path), 4, descriptor, 4096, ctypes.byref(ctypes.c_uint32()))
        return descriptor.raw

    nn.Dense(2, 2).save(path := tmp_path / "net")
    usual, descriptor = access_list(), ctypes.c_void_p()
    everyone_may_do_all = "D:P(A;;FA;;;WD)"
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(everyone_may_do_all, 1, ctypes.byref(descriptor), None)
    assert security.SetFileSecurityW(str(path), 4, descriptor)
    chosen = access_list()
    nn.Dense(3, 3).save(path)
    assert access_list() == chosen != usual


def test_an_entry_that_was_made_without_the_secret_is_a_miss(tmp_path, monkeypatch):
    entries = cache.DiskCache(tmp_path, 1 << 20)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_secret", lambda: b"another user's")
        entries.put("a1", "one")
        assert entries.get("a1") == "one"
    assert entries.get("a1") is None


@needs_windows
def test_the_secret_is_made_once_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_dir", lambda *_, **__: tmp_path)
    secret = cache._secret.__wrapped__
    first = secret()
    assert (len(first), secret()) == (32, first)
    (tmp_path / "cache-secret").write_bytes(b"")
    assert secret() is None and secret() not in (None, first)


@needs_windows
def test_an_entry_that_another_process_is_reading_blocks_nothing(tmp_path):
    entries = cache.DiskCache(tmp_path, 16 * 1500)
    entries.put("a1", bytes(1000))
    with open(entries.entries()[0], "rb"):
        entries.put("a1", bytes(1000))
        entries.put("a2", bytes(1000))
    assert (entries.get("a2"), len(entries.entries())) == (bytes(1000), 2)


@needs_windows
def test_an_affinity_mask_limits_the_threads(monkeypatch):
    monkeypatch.delenv("SYMGRAPH_NUM_THREADS", raising=False)
    script = "import psutil; psutil.Process().cpu_affinity([0]); check(pairwise()); print(workers())"
    assert python(script) == "0"


def test_a_path_that_the_output_s_encoding_lacks_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    monkeypatch.setenv("SYMGRAPH_CACHE_DIR", str(tmp_path / "\u732b"))
    assert rb"\u732b: 0 entries" in subprocess.check_output([sys.executable, "-m", "symgraph", "cache"])
