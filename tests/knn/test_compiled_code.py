"""How kernels are compiled, cached and loaded. Each case needs a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

SEARCH = """
import sys, rowmill as rm
print(rm.Reference.build([0, 5, 9]).query([6], 2, {method!r})[1].tolist(), "numba" in sys.modules)
"""
KERNELS = """
import sys, numpy as np
from rowmill.jit import kernel

@kernel()
def total(values, scale, negate):
    result = 0.0
    for value in values:
        result += value * scale
    return -result if negate else result, len(values)

@kernel()
def doubled(values):
    return values * 2

def show():
    print(total(np.arange(6.0)[::2], 2, True), "numba" in sys.modules, doubled(np.arange(2)).tolist())
"""
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt,+popcnt"}


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_a_small_search_compiles_nothing(tmp_path):
    assert python("-c", SEARCH.format(method="exact"), XDG_CACHE_HOME=str(tmp_path)) == "[[1, 2]] False"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tree", "bnlj", "zknn"])
def test_cached_kernels_run_without_numba(method):
    assert python("-c", SEARCH.format(method=method)).startswith("[[1, 2]]")
    assert python("-c", SEARCH.format(method=method)) == "[[1, 2]] False"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_a_damaged_or_unwritable_cache_only_costs_time(working_directory):
    (working_directory / "some_kernels.py").write_text(KERNELS)

    def run(cache):
        return python("-c", "import some_kernels; some_kernels.show()", XDG_CACHE_HOME=str(working_directory / cache))

    compiled, loaded = "(-12.0, 3) True [0, 2]", "(-12.0, 3) False [0, 2]"
    assert [run("cache"), run("cache")] == [compiled, loaded]
    (code,) = working_directory.rglob("total-*.code")
    code.write_bytes(code.read_bytes()[:-50])
    assert [run("cache"), run("cache"), run("some_kernels.py")] == [compiled, loaded, compiled]


@pytest.mark.slow
def test_exact_search_with_numba_held_to_avx2():
    import llvmlite.binding as llvm

    if platform.machine() != "x86_64" or not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("needs a processor with AVX2")
    tests = Path(__file__).with_name("test_exact.py")
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests), "-k", "not airports", **AVX2)
