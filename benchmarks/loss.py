"""How the loss scales: with the batch's shape, on large graphs, and with a cold kernel cache.

To run only some sections, pass their names: shapes, large_graphs, start_up.
"""

import os
import random
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable

import torch
from batches import (
    build_compiler,
    generate_random_scores,
    load_phone_lexicon,
    load_wsj_graph,
    make_batch,
    run_forward_backward,
)
from common import describe_machine, measure_median_seconds

from lfmmi_plugin import LFMMILoss

BASE_LENGTHS = [375] * 32


def print_row(
    label: str, case_seconds: float, baseline_seconds: float, baseline_label: str
) -> None:
    times = f"{case_seconds * 1e3:.1f} | {baseline_seconds * 1e3:.1f}"
    ratio = case_seconds / baseline_seconds
    print(f"| {label} | {baseline_label} | {times} | {ratio:.2f} |", flush=True)


def create_step(
    loss: LFMMILoss, lengths: list[int], peak: float, round_count: int, padded_length: int = 0
) -> Callable[[int], None]:
    """Return a function that runs a step on batch `n`."""
    batches = [
        make_batch(loss.compiler.lexicon, lengths, peak, padded_length)
        for _ in range(round_count + 1)
    ]
    return lambda n: batches[n].run_lfmmi_step(loss)


def measure_peak_megabytes(function: Callable[[], object]) -> float:
    """Return the peak MB that NumPy and Numba allocate in `function`. Inputs are not counted."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def compare_shapes() -> None:
    """Print the cost of each variation, relative to the phone bigram at B=32, T=375."""
    loss, round_count = LFMMILoss(build_compiler(load_phone_lexicon())), 9
    prefix_loss = LFMMILoss(loss.compiler, prefix_weight=1.0)
    variable_lengths = [50 + 650 * i // 31 for i in range(32)]

    def compare_case(
        label: str, case: tuple, baseline: tuple, baseline_label: str, factor: float = 1
    ) -> None:
        steps = (
            create_step(*arguments[:3], round_count, *arguments[3:])
            for arguments in (case, baseline)
        )
        case_seconds, baseline_seconds = measure_median_seconds(round_count, *steps)
        print_row(label, case_seconds, factor * baseline_seconds, baseline_label)

    base = loss, BASE_LENGTHS, 10
    compare_case(
        "Gradients through the curves (prefix loss)",
        (prefix_loss, BASE_LENGTHS, 10),
        base,
        "the loss alone",
    )
    compare_case("Overconfident scores, times 5", (loss, BASE_LENGTHS, 50), base, "peaked")
    compare_case("Overconfident scores, times 50", (loss, BASE_LENGTHS, 500), base, "peaked")
    compare_case(
        "Lengths from 50 to 700",
        (loss, variable_lengths, 10),
        base,
        "as many frames, even",
        sum(variable_lengths) / sum(BASE_LENGTHS),
    )
    compare_case("Padded to T=1,500", (*base, 1500), base, "no padding")
    compare_case("B=3, T=50", (loss, [50] * 3, 10), (loss, [50] * 8, 10), "B=8")
    compare_case("B=17, T=375", (loss, [375] * 17, 10), (loss, [375] * 16, 10), "B=16")
    compare_case("B=320", (loss, BASE_LENGTHS * 10, 10), base, "10 times B=32", 10)

    long_batch = make_batch(load_phone_lexicon(), [15_000], 10)
    (seconds,) = measure_median_seconds(1, lambda _: long_batch.run_lfmmi_step(loss))
    megabytes = measure_peak_megabytes(lambda: long_batch.run_lfmmi_step(loss))
    print(f"| A 10-minute utterance: {megabytes:.0f} MB | | {seconds * 1e3:.0f} | | |")


def compare_large_graphs() -> None:
    trigram = load_wsj_graph()
    fourgram = build_compiler(load_phone_lexicon(), order=4, max_ngrams=50_000).denominator
    scores = generate_random_scores(trigram, 128, 700)
    fourgram_scores = generate_random_scores(fourgram, 16, 700)
    trigram_seconds, fourgram_seconds = measure_median_seconds(
        3,
        lambda _: run_forward_backward(trigram, scores),
        lambda _: run_forward_backward(fourgram, fourgram_scores),
    )
    extra_megabytes = (
        measure_peak_megabytes(lambda: run_forward_backward(trigram, scores)) - scores.nbytes / 1e6
    )
    print(
        f"| WSJ trigram, B=128, T=700: {extra_megabytes:.0f} MB above gradients "
        f"| | {trigram_seconds * 1e3:.0f} | | |"
    )
    per_arc = trigram_seconds / 8 * len(fourgram.arcs.src) / len(trigram.arcs.src)
    print_row(f"Phone 4-gram, {fourgram}, B=16", fourgram_seconds, per_arc, "WSJ, per arc")

    def compare_case(
        label: str, case: torch.Tensor, baseline: torch.Tensor, baseline_label: str, factor: int = 1
    ) -> None:
        case_seconds, baseline_seconds = measure_median_seconds(
            3, *(lambda _, x=x: run_forward_backward(trigram, x) for x in (case, baseline))
        )
        print_row(label, case_seconds, factor * baseline_seconds, baseline_label)

    base_scores = generate_random_scores(trigram, 16, 700)
    long_scores = generate_random_scores(trigram, 16, 7000)
    compare_case("WSJ, T=7,000", long_scores, base_scores, "10 times T=700", 10)
    peaks = [
        measure_peak_megabytes(lambda x=x: run_forward_backward(trigram, x))
        for x in (long_scores, base_scores)
    ]
    print(f"| The same, memory: {peaks[0]:.0f} MB against {peaks[1]:.0f} MB | | | | |")
    compare_case(
        "WSJ, scores spread by 20",
        generate_random_scores(trigram, 16, 700, 20),
        base_scores,
        "by 1",
    )
    compare_case(
        "WSJ, spread by 150: all out of range",
        generate_random_scores(trigram, 16, 700, 150),
        base_scores,
        "by 1",
    )


_FIRST_LOSS_PROGRAM = """
import time, torch
start = time.perf_counter()
import lfmmi_plugin
imported = time.perf_counter()
compiler = lfmmi_plugin.GraphCompiler.from_texts(["turn on", "turn off"])
scores = torch.zeros(1, 20, compiler.num_outputs, requires_grad=True)
lfmmi_plugin.LFMMILoss(compiler)(scores, [20], ["turn on"]).loss.backward()
print(f"import {imported - start:.3f} s, first loss {time.perf_counter() - imported:.2f} s")
"""


def time_start_up() -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in "cold", "warm":
            print(f"Start-up, {cache_state}: ", end="", flush=True)
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            subprocess.run([sys.executable, "-c", _FIRST_LOSS_PROGRAM], env=environment, check=True)


SECTIONS = {
    "shapes": compare_shapes,
    "large_graphs": compare_large_graphs,
    "start_up": time_start_up,
}

if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    if not sys.argv[1:]:
        print(describe_machine())
        print("| Work | Against | Ours (ms) | Theirs (ms) | Ratio |\n|---|---|---|---|---|")
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
