"""Compiled functions under signals and cache I/O failures."""

import os
import signal
import subprocess
import sys

import numba
import numpy as np
import pytest

from lfmmi_plugin.compat.jit import compile_function

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX timers and limits")


@compile_function
def allocate_after_loop(step_count):
    value = 0.0
    for _ in range(step_count):
        value = np.cos(value)
    return np.full(1, value), np.zeros(2), np.zeros(3)


@pytest.mark.parametrize("exception", [KeyboardInterrupt, SystemExit])
def test_signal_handler_exception_propagates_from_compiled_call(exception):
    def raise_exception(*_):
        raise exception

    allocate_after_loop(1)
    previous_handler = signal.signal(signal.SIGVTALRM, raise_exception)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(exception):
            [allocate_after_loop(5_000_000) for _ in range(100)]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


PROGRAM = """
import resource, sys
from lfmmi_plugin.compat.jit import compile_function

@compile_function
def get_constant():
    return {}

if sys.argv[1:]:  # The file size limit admits the cache index, but not the machine code.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
print(get_constant(), len(get_constant.stats.cache_hits))
"""


def test_cache_io_failure_recompiles_without_stale_code(tmp_path):
    def run_program(*arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", program, *arguments]
        return subprocess.check_output(command, env=environment, text=True).split()

    (program := tmp_path / "program.py").write_text(PROGRAM.format(1))
    assert run_program() == ["1", "0"]
    program.write_text(PROGRAM.format(22))
    assert [run_program("full"), run_program(), run_program()] == [
        ["22", "0"],
        ["22", "0"],
        ["22", "1"],
    ]
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    assert run_program() == ["22", "0"]


def test_compilation_is_logged_only_on_cache_miss(tmp_path):
    program = (
        "import gc; from lfmmi_plugin import NgramLM; "
        "NgramLM.estimate([['a']], 2); assert gc.isenabled()"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for expected in 1, 0:
        command = [sys.executable, "-c", program]
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        )
        assert (process.stdout, process.stderr.count("is compiling")) == ("", expected)


RECORD_PROGRAM = """
import collections
from lfmmi_plugin.compat.jit import compile_function

{0} = collections.namedtuple("{0}", "x")
print(compile_function(lambda record: record.x)({0}(7)))
"""


def test_cache_index_with_renamed_namedtuple_is_ignored(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for name in "Old", "Renamed":
        (tmp_path / "kernel.py").write_text(RECORD_PROGRAM.format(name))
        command = [sys.executable, "-B", "-c", "import kernel"]
        assert subprocess.check_output(command, cwd=tmp_path, env=environment).strip() == b"7"


def test_third_party_function_compiles_without_logging(caplog):
    namespace = {}
    # The function has no `__module__`, like the functions that SymPy generates.
    exec("def double(x): return 2 * x", namespace)
    assert numba.njit(namespace["double"])(4) == 8
    assert not caplog.records
