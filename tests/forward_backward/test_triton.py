"""Tests of the Triton backend that need no GPU."""

import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton_backend.parity import build_bigram_compiler, build_skewed_graph

from lfmmi_plugin import prefix_scores
from lfmmi_plugin.forward_backward import backends
from lfmmi_plugin.forward_backward.total_scores import ALL_PATHS
from lfmmi_plugin.forward_backward.triton import parity_check, sparse_schedule
from lfmmi_plugin.graphs.batch import pack_graphs

REPOSITORY_ROOT = Path(__file__).parents[2]

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def run_in_interpreter(
    module, *arguments, blocked_modules=("xopen", "kaldialign", "lhotse", "hydra")
):
    """Run `module` under Triton's interpreter, with imports of `blocked_modules` disabled.

    By default these are the packages that a GPU machine may lack.
    """
    path = os.pathsep.join([str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "benchmarks"), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}  # Triton reads it on import.
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Hydra registers a pytest plugin.
    program = (
        "import runpy, sys; "
        f"sys.modules.update(dict.fromkeys({blocked_modules})); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=env, text=True, capture_output=True)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-3000:]
    return process.stdout


@needs_triton
@pytest.mark.slow
def test_backend_suite_passes_in_interpreter():
    assert " passed" in run_in_interpreter(
        "pytest", "tests", "--triton", "-q", "-o", "filterwarnings="
    )


@needs_triton
@pytest.mark.slow
@pytest.mark.usefixtures("data")
def test_gpu_benchmark_runs_in_interpreter():
    assert run_in_interpreter("gpu", "--tiny", blocked_modules=()).count("| Characters |") == 3


@needs_triton
@pytest.mark.slow
def test_fake_device_suite_passes():
    assert " passed" in run_in_interpreter("pytest", "tests/fake_device", "-q", blocked_modules=())


@pytest.fixture(params=[80, 89, 90], ids="sm_{}".format)
def compiled_kernels(request, monkeypatch):
    """A dict of kernels by hash. A launch only compiles its kernel, for a mocked GPU target."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    kernels, original_run = {}, triton.JITFunction.run

    def compile_only(*arguments, **options):
        kernel = original_run(*arguments, **options | {"warmup": True})
        assert kernel.metadata.target.arch == request.param
        kernels[kernel.hash] = kernel
        return defaultdict(lambda: lambda *arguments: None)  # a no-op launcher for any grid

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


def launch_kernels(graph_sets, scores):
    from lfmmi_plugin.forward_backward.triton.batch_pass import TritonBatchPass

    batch = TritonBatchPass(scores, np.full(len(scores), scores.shape[1]), graph_sets)
    batch._needs_float64 = lambda norms: False  # No kernel has run, so `norms` is uninitialised.
    batch.run_backward(batch.curves, scores.dtype)


def inspect_kernel(tool, option, kernel, directory):
    """Run `tool`, a CUDA utility shipped with Triton, on the cubin of `kernel`. Return stdout."""
    import triton

    (directory / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    program = Path(triton.__file__).parent / "backends/nvidia/bin" / tool
    return subprocess.check_output([program, option, directory / "kernel.cubin"], text=True)


@needs_triton
@pytest.mark.slow
def test_every_kernel_compiles_without_spills(compiled_kernels, tmp_path):
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        launch_kernels(
            [build_skewed_graph(10, 0, 20), ALL_PATHS], torch.zeros(2, 3, 5, dtype=dtype)
        )
    for state_count in 1500, 3000, 5000:
        launch_kernels([build_skewed_graph(state_count, 0, 20)], torch.zeros(2, 3, 5))
    for token_count in 30, 100, 499, 1000, 2100:
        graph = build_bigram_compiler(token_count).denominator
        for dtype in [torch.float32, torch.float64][: 1 + (token_count > 100)]:
            launch_kernels([graph], torch.zeros(2, 3, token_count + 1, dtype=dtype))
    name_counts = Counter(kernel.name for kernel in compiled_kernels.values())
    assert [name_counts[name] for name in ("run_recursion", "run_forward", "run_backward")] == [
        8,
        8,
        8,
    ]
    for kernel in compiled_kernels.values():
        # The streamed product's elementwise code may spill registers: it runs once per matrix.
        indices = {name: index for index, name in enumerate(kernel.src.signature)}
        is_streamed = kernel.src.constants.get((indices.get("RESIDENT"),)) is False
        assert is_streamed or " STACK:0 " in inspect_kernel(
            "cuobjdump", "-res-usage", kernel, tmp_path
        )
        assert kernel.metadata.shared <= 99 * 1024  # the minimum limit among sm_80 and later GPUs
        # A float64 constant that was rounded to float32 would end in at least seven hex zeros.
        assert not re.search(r"0d3F(F7154|E62E4)\w{2}0{7}", kernel.asm["ptx"])
        assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", kernel.asm["ptx"])
        if kernel.name == "run_recursion":
            assert "f64" not in kernel.asm["ptx"]
            assert "barrier" not in kernel.asm["ttir"]  # Only the compiler inserts barriers.
            # Conversions from int64 would also run on the float64 units.
            disassembly = inspect_kernel("nvdisasm", "--print-code", kernel, tmp_path)
            assert "IMAD" in disassembly
            assert not re.search(r"\b(D(ADD|MUL|FMA|SETP)|[IF]2[IF]\S*64)\b", disassembly)


@needs_triton
@pytest.mark.slow
def test_new_shapes_do_not_recompile(compiled_kernels, compiler):
    kernel_counts = []
    for batch_size, frame_count, unit_count in (3, 50, 5), (1, 1, 16), (16, 32, 7):
        numerators = pack_graphs([compiler.numerator("go " * frame_count)] * batch_size)
        scores = torch.zeros(batch_size, frame_count, unit_count + 1)
        for view in scores, scores[..., 1:]:
            launch_kernels([numerators, compiler.denominator], view)
        kernel_counts.append(len(compiled_kernels))
    assert kernel_counts == [10] * 3


@pytest.mark.parametrize("state_count", [3000, 100_000])
def test_schedule_levels_have_no_read_write_hazard(state_count):
    """The interpreter runs the programs of a launch sequentially, so it cannot detect a race."""
    for plan in sparse_schedule.search_plans(build_skewed_graph(state_count, 20, 3 * state_count)):
        level_count, tiles, _, chunks = plan[: sparse_schedule.LEVELS]
        first_tiles = plan[sparse_schedule.LEVELS :][: level_count + 1]
        first_chunks, tile_size = plan[tiles + first_tiles], sparse_schedule.TILE_SIZE
        sources = plan[chunks:].reshape(-1, 3, tile_size * sparse_schedule.CHUNK_WIDTH)[:, 0]
        assert level_count > 1
        for level in range(level_count):  # Level 0 writes the states to the other buffer half.
            first_written = first_tiles[level or level_count] * tile_size
            assert sources[first_chunks[level] : first_chunks[level + 1]].max() < first_written


@needs_triton
def test_cpu_scores_are_rejected(compiler):
    with pytest.raises(ValueError, match="on cpu, which is not an NVIDIA GPU"):
        prefix_scores(torch.zeros(1, 2, 5), [2], compiler.denominator, backend="triton")


@pytest.mark.parametrize(
    ("triton", "message"),
    [
        (None, r"pip install 'lfmmi-plugin\[triton\]'"),
        (SimpleNamespace(__version__="3.2.0+git1"), r"need Triton 3\.6 or later, and this is 3\.2"),
    ],
)
def test_missing_or_outdated_triton_raises(compiler, monkeypatch, triton, message):
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(
        backends, "get_unavailable_reason", parity_check.get_unavailable_reason.__wrapped__
    )
    with pytest.raises(ValueError, match=message):
        prefix_scores(torch.zeros(1, 2, 5), [2], compiler.denominator, backend="triton")
