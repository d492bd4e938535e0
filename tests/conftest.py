import gc
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lfmmi_plugin import GraphCompiler, Lexicon


@cache
def get_k2_skip_reason():
    """Return the reason why k2 cannot be imported, or None."""
    try:
        import k2  # noqa: F401
    except ImportError as error:
        return f"{error}: `make test-k2` runs this test"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("k2") and get_k2_skip_reason():
        pytest.skip(get_k2_skip_reason())


TEST_DIRECTORY = Path(__file__).parent
# `--triton` runs only these files and `TRITON_TEST_DIRECTORY`. Their tests take the fixtures
# `backend` and `device`. Without the option, these files run on the CPU.
FOR_EVERY_BACKEND = ["test_invariants.py", "test_prefix_scores.py"]
TRITON_TEST_DIRECTORY = TEST_DIRECTORY / "triton_backend"
SUBPROCESS_TEST_DIRECTORY = TEST_DIRECTORY / "fake_device"


def pytest_addoption(parser):
    parser.addoption(
        "--triton",
        action="store_true",
        help="test the Triton backend: on a GPU, or in the interpreter if TRITON_INTERPRET=1",
    )


def pytest_configure(config):
    if os.environ.get("TRITON_INTERPRET") == "1":
        from triton_backend.interpreter import speed_up_interpreter

        speed_up_interpreter()
    # A GPU machine may lack xopen. These tests use no compressed files, so `open` replaces it.
    if config.getoption("triton", False) and not find_spec("xopen"):
        sys.modules["xopen"] = SimpleNamespace(
            xopen=lambda path, mode, threads, **options: Path(path).open(mode, **options)  # noqa: SIM115
        )


def pytest_ignore_collect(collection_path, config):
    if not config.getoption("triton", False):
        return collection_path in (TRITON_TEST_DIRECTORY, SUBPROCESS_TEST_DIRECTORY) or None
    if collection_path.is_dir() or collection_path.parent == TRITON_TEST_DIRECTORY:
        return None
    return collection_path.name not in FOR_EVERY_BACKEND or None


@pytest.hookimpl(trylast=True)  # after `-m` has deselected tests
def pytest_collection_modifyitems(items):
    """Sort the files with slow tests first, so that no worker starts one at the end of the run."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


def pytest_collection_finish():
    """Exclude the imported libraries' objects from every later garbage collection."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


@pytest.fixture(scope="session")
def backend(pytestconfig):
    return "triton" if pytestconfig.getoption("triton", False) else "cpu"


@pytest.fixture(scope="session")
def device(backend):
    """The device on which the tests create scores for `backend`."""
    if backend == "cpu" or os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.exit("--triton requires a CUDA device or TRITON_INTERPRET=1.", returncode=1)
    return torch.device("cuda")


@pytest.fixture
def full_speed(backend, device):
    """Skip a test that would take too long in Triton's interpreter."""
    if backend == "triton" and device.type != "cuda":
        pytest.skip("requires a GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The directory of public corpora and test files."""
    if not os.environ.get("LFMMI_TEST_DATA"):
        pytest.skip("LFMMI_TEST_DATA is not set to the directory of public test data")
    return Path(os.environ["LFMMI_TEST_DATA"])


@pytest.fixture
def write(tmp_path):
    """A function that writes text or bytes to a file in `tmp_path`, and returns its path."""

    def write_file(content, name="file.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="session")
def compiler():
    """A compiler with four phones and three words, one of which has two pronunciations."""
    lexicon = Lexicon({"go": [["G", "O"]], "no": [["N", "O"]], "on": [["O", "N"], ["A", "N"]]})
    return GraphCompiler.from_texts(["go on", "no", "no no", "go"], lexicon=lexicon)
