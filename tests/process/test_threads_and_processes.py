import ast
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import joblib
import llvmlite.binding
import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph import cores
from symgraph.compile import native
from tests.platforms import IS_WINDOWS, needs_fork
from tests.process.programs import check, pairwise, python, workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it uses Linux's calls")


def test_many_threads_compile_and_call_while_the_pool_is_resized():
    common, start = pairwise(), threading.Barrier(12)

    def work(number):
        start.wait()
        own = pairwise(power := 1 + number % 3)
        for turn in range(10):
            check(own, power, 600 + number)
            check(common, 2, 100 * turn + number)
            sg.config.num_threads = 1 + (number + turn) % 4
            sg.free_resources()

    with sg.config.change_flags(), ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))
    assert common.stats.variants <= 4


@pytest.mark.parametrize("mode", ["llvm", "numba"])
def test_threads_that_all_miss_together_share_each_compilation(mode, monkeypatch):
    """Without a GIL they do miss together. Barriers bring that about here."""
    x, misses, first_that_fits = T.dvector(), threading.local(), native.first_that_fits
    f, together = sg.function([x], x.sum(), mode), threading.Barrier(12)

    def wait_for_the_others(entries, *arguments):
        result = first_that_fits(entries, *arguments)
        misses.count = getattr(misses, "count", 0) + 1
        if misses.count <= 2:
            together.wait(120)
        return result

    monkeypatch.setattr(native, "first_that_fits", wait_for_the_others)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(f, map(np.ones, range(20, 32)))) == list(range(20, 32))
    assert f.stats.variants == 2


def call_and_compile(f):
    check(f)
    check(pairwise(3), 3)
    return os.getpid()


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_child_process_after_a_threaded_call(method):
    check(f := pairwise())
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(call_and_compile, f).result(120) != os.getpid()
    check(f)


CHILDREN = """
import multiprocessing, os
from tests.process.programs import *
from symgraph import cores

cores.available_cores = lambda: 4
check(f := pairwise())  # a spawned child does this too

def threads(setting=None):
    if setting:
        sg.config.num_threads = setting
    check(f)
    return 1 + workers()

if __name__ == "__main__":
    can_fork = hasattr(os, "fork")
    for method in ("fork", "spawn") if can_fork else ("spawn",):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(threads), pool.apply(threads, [3]), flush=True)
    for sg.config.num_threads in (None, 2) if can_fork else ():
        if not os.fork():
            print(workers(), threads(), flush=True)
            os._exit(0)
        os.wait()
    print(1 + workers())
"""


def test_a_child_process_takes_one_thread_unless_it_is_given_more(tmp_path, monkeypatch):
    for variable in ("SYMGRAPH_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    (script := tmp_path / "children.py").write_text(CHILDREN)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    shown = subprocess.check_output([sys.executable, script], text=True, timeout=300)
    # Two pools' workers; two plain forks, which start no thread before their first call; and the parent.
    assert shown.splitlines() == (["1 3", "4"] if IS_WINDOWS else ["1 3", "1 3", "0 1", "0 2", "4"])


@needs_fork
def test_fork_while_other_threads_call_and_compile():
    f, done = pairwise(), threading.Event()

    def until_done(action):
        while not done.is_set():
            action()

    with sg.config.change_flags(num_threads=2), ThreadPoolExecutor() as pool:
        busy = [pool.submit(until_done, action) for action in (lambda: check(f), lambda: check(pairwise()))]
        try:
            for _ in range(4):
                # This child ends at once: the executor's exit hook would wait for the parent's threads.
                child = multiprocessing.get_context("fork").Process(
                    target=lambda: os._exit(call_and_compile(f) and workers() != 1), daemon=True
                )
                child.start()
                child.join(120)
                assert child.exitcode == 0
        finally:
            done.set()
    assert [task.result() for task in busy] == [None, None]


@needs_fork
def test_fork_while_another_thread_frees_code():
    check(f := pairwise())
    is_inside = threading.Event()

    def free_slowly():
        with llvmlite.binding.ffi.lib._lock:
            is_inside.set()
            time.sleep(0.3)

    threading.Thread(target=free_slowly).start()
    is_inside.wait()
    child = multiprocessing.get_context("fork").Process(target=call_and_compile, args=[f], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_joblib_s_workers_get_a_function_and_keep_to_their_share_of_the_cores():
    total, x = sg.shared(1.0), T.dscalar()
    add, f = sg.function([x], total + x, updates={total: total + x}), pairwise()
    check(f)

    def work(amount):
        check(f)
        return add(amount), workers()

    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)(map(joblib.delayed(work), [1, 2])) == [(2, 0), (3, 0)]
    assert total.get_value() == 1


ENDINGS = {
    "idle workers": "check(pairwise())",
    "a daemon thread in a kernel": """
        check(f := pairwise())
        f(np.ones(3))
        threading.Thread(target=f, args=[np.ones(10**7)], daemon=True).start()
        threading.Event().wait(0.2)
    """,
    "a daemon thread that compiles": """
        check(pairwise())
        from symgraph_codegen.backends.llvm import jit
        y = x = T.dvector()
        for _ in range(100):
            y = T.tanh(y) / y.sum()
        threading.Thread(target=sg.function([x], y), args=[np.ones(100)], daemon=True).start()
        while not jit._translating:
            threading.Event().wait(0.01)
    """,
    "a first call from atexit": "import atexit; atexit.register(lambda: check(pairwise()))",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_clean_exit(ending, monkeypatch):
    monkeypatch.setenv("SYMGRAPH_NUM_THREADS", "3")
    assert python(ENDINGS[ending]) == ""


def test_a_process_that_may_start_no_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with sg.config.change_flags(num_threads=workers() + 3):
        check(pairwise())


@needs_affinity
def test_an_affinity_mask_limits_the_threads_and_more_than_it_allows_still_work(monkeypatch):
    monkeypatch.delenv("SYMGRAPH_NUM_THREADS", raising=False)
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        check(f := pairwise())
        print(workers())
        sg.config.num_threads = 8
        check(f)
        print(workers())
    """
    assert python(script).split() == ["0", "7"]


@needs_affinity
@pytest.mark.parametrize("is_pinned", [False, True])
def test_openmp_s_binding_of_the_main_thread_does_not_confine_the_pool(is_pinned, monkeypatch):
    """A mask that the user set before OpenMP was loaded still holds."""
    if len(allowed := os.sched_getaffinity(0)) < 2 or cores.cpu_quota() == 1:
        pytest.skip("it needs two cores")
    for variable in ("SYMGRAPH_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("OMP_PLACES", "threads")
    mask = set(sorted(allowed)[: 1 if is_pinned else 2])
    script = f"""
        import os
        os.sched_setaffinity(0, {mask})
        import sklearn.utils._openmp_helpers
        check(pairwise())
        print([os.sched_getaffinity(thread.native_id) for thread in threading.enumerate()])
    """
    assert ast.literal_eval(python(script)) == [{min(mask)}, *[mask] * (len(mask) - 1)]


V1 = "4:memory:/other\n2:cpu,cpuacct:/docker/a\n0::/"
QUOTAS = {
    "a container": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "a fraction": ("0::/", {"cpu.max": "50000 100000"}, 1),
    "no limit": ("0::/a", {"a/cpu.max": "max 100000"}, None),
    "a parent's": ("0::/a/b:c", {"a/b:c/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
    "a neighbour's": ("0::/a", {"b/cpu.max": "100000 100000"}, None),
    "version 1": (V1, {"cpu/docker/a/cpu.cfs_quota_us": "4000", "cpu/docker/a/cpu.cfs_period_us": "1000"}, 4),
    "its container": (V1, {"cpu/cpu.cfs_quota_us": "3000", "cpu/cpu.cfs_period_us": "1000"}, 3),
    "its lack of a limit": (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, None),
    "not Linux": (None, {}, None),
}


@needs_affinity
@pytest.mark.parametrize("case", QUOTAS)
def test_a_cpu_quota_limits_the_threads(case, tmp_path, monkeypatch):
    groups, limits, expected = QUOTAS[case]
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    if groups:
        files["proc/self/cgroup"] = groups
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    quota = cores.cpu_quota(tmp_path)
    with sg.config.change_flags(num_threads=None), monkeypatch.context() as patch:
        patch.setattr(cores, "cpu_quota", lambda: quota)
        patch.setattr(os, "sched_getaffinity", lambda _: np.arange(64))
        patch.delenv("OMP_NUM_THREADS", raising=False)
        assert cores.thread_count() == (expected or 64)


@pytest.mark.parametrize(
    ("text", "expected"), [("3", 3), (" 4,2", 4), ("99", 8), ("0", 8), ("", 8), ("x", 8)]
)
def test_openmp_s_variable_lowers_the_default_only(text, expected, monkeypatch):
    with sg.config.change_flags(num_threads=None), monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", text)
        patch.setattr(cores, "available_cores", lambda: 8)
        assert cores.thread_count() == expected
        sg.config.num_threads = 2
        assert cores.thread_count() == 2
