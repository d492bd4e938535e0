"""The loss, its three curves and the backward pass, against torch's CTC loss.

Batches have held-out transcripts, and numerators are built inside the timed call. To run only some
sections, pass their names: ratios, options, cores, avx2.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from unittest.mock import patch

import torch
from batches import COMPILER_FACTORIES, BenchmarkBatch, get_compiler, make_batch
from common import describe_machine, measure_median_seconds

from lfmmi_plugin import GraphCompiler, LFMMILoss
from lfmmi_plugin.forward_backward.cpu import backend, batch_scores
from lfmmi_plugin.utils import threads

SMALL_CASES = [
    ("500 pieces", 4, 375),
    ("5,000 pieces", 4, 375),
    ("Phones", 16, 100),
    ("Phones", 1, 50),
]
FLAT, PEAKED = 0, 10


def make_batches(
    name: str, batch_size: int, length: int, peak: float
) -> tuple[list[BenchmarkBatch], int]:
    """Return the batches that the rounds cycle through, and the number of rounds."""
    is_large = batch_size * length * get_compiler(name).num_outputs > 10**7
    batch_count = 2 if is_large else 16 if batch_size > 1 else 100
    lexicon = get_compiler(name).lexicon
    batches = [make_batch(lexicon, [length] * batch_size, peak) for _ in range(batch_count)]
    return batches, 5 if is_large else batch_count - 1


def compare_with_ctc(name: str, batch_size: int, length: int, peak: float) -> str:
    loss = LFMMILoss(get_compiler(name))
    batches, round_count = make_batches(name, batch_size, length, peak)
    lfmmi_seconds, ctc_seconds = measure_median_seconds(
        round_count,
        lambda n: batches[n % len(batches)].run_lfmmi_step(loss),
        lambda n: batches[n % len(batches)].run_ctc_step(),
    )
    return format_ratio(lfmmi_seconds, ctc_seconds)


def format_ratio(first: float, second: float) -> str:
    return f"{first * 1e3:.2f} / {second * 1e3:.2f} = {first / second:.2f}"


def print_ctc_ratios() -> None:
    print("| Units | N-grams | B, T | Flat: ms, ratio | Peaked |\n|---|---|---|---|---|")
    for name, batch_size, length in [
        *((name, 32, 375) for name in COMPILER_FACTORIES),
        *SMALL_CASES,
    ]:
        ngram_count = sum(
            len(ngram_table.words) for ngram_table in get_compiler(name).token_lm.ngrams()[1:]
        )
        cells = " | ".join(
            compare_with_ctc(name, batch_size, length, peak) for peak in (FLAT, PEAKED)
        )
        print(f"| {name} | {ngram_count:,} | {batch_size}, {length} | {cells} |", flush=True)


def print_avx2_ratios() -> None:
    """Rerun `ratios` with the Numba kernels limited to AVX2. Torch is not limited."""
    print("Compiled for AVX2:", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        target = {"CPU_NAME": "haswell", "CPU_FEATURES": "+avx2,+fma", "CACHE_DIR": directory}
        environment = os.environ | {f"NUMBA_{key}": value for key, value in target.items()}
        subprocess.run([sys.executable, __file__, "ratios"], env=environment, check=True)


def print_option_costs() -> None:
    """Print the time with each option, relative to the loss at its defaults."""
    names = "ctc_weight", "prefix_weight", "acoustic_scale", "l2_weight", "boost"
    print(f"| Units | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for name in "500 pieces", "5,000 pieces", "5,000 pieces, little text":
        batches, round_count = make_batches(name, 32, 375, PEAKED)
        option_sets = [{}, *({option: 0.5} for option in names)]
        losses = [LFMMILoss(get_compiler(name), **options) for options in option_sets]
        steps = (lambda n, x=x, b=batches: b[n % len(b)].run_lfmmi_step(x) for x in losses)
        baseline, *times = measure_median_seconds(round_count, *steps)
        cells = " | ".join(f"{seconds / baseline:.2f}" for seconds in times)
        print(f"| {name} | {cells} |", flush=True)


def measure_parallel_fraction(batch: BenchmarkBatch, compiler: GraphCompiler) -> float:
    """Return the fraction of single-threaded time that is spent inside `map_on_threads`."""
    loss, parallel_seconds = LFMMILoss(compiler, threads=1), []

    def map_and_time(*arguments: object) -> object:
        start = time.perf_counter()
        result = threads.map_on_threads(*arguments)
        parallel_seconds.append(time.perf_counter() - start)
        return result

    with (
        patch.object(backend, "map_on_threads", map_and_time),
        patch.object(batch_scores, "map_on_threads", map_and_time),
    ):
        start = time.perf_counter()
        for _ in range(3):
            batch.run_lfmmi_step(loss)
        return sum(parallel_seconds) / (time.perf_counter() - start)


def print_thread_scaling() -> None:
    print("| Units | B | One thread over two: ms, ratio | Parallel share |\n|---|---|---|---|")
    for name, batch_size in [*((name, 32) for name in COMPILER_FACTORIES), ("5,000 pieces", 4)]:
        batches, round_count = make_batches(name, batch_size, 375, PEAKED)
        losses = [LFMMILoss(get_compiler(name), threads=count) for count in (1, 2)]
        steps = (lambda n, x=x, b=batches: b[n % len(b)].run_lfmmi_step(x) for x in losses)
        one, two = measure_median_seconds(round_count, *steps)
        fraction = measure_parallel_fraction(batches[0], get_compiler(name))
        print(f"| {name} | {batch_size} | {format_ratio(one, two)} | {fraction:.0%} |", flush=True)


SECTIONS = {
    "ratios": print_ctc_ratios,
    "options": print_option_costs,
    "cores": print_thread_scaling,
    "avx2": print_avx2_ratios,
}

if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    print(describe_machine())
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
