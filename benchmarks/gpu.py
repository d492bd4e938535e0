"""The loss on a GPU, forward and backward with all curves, against torch's CTC loss.

Every round has new transcripts, so numerators are built and uploaded inside the timed call. CTC
gets precomputed targets. `--tiny` shrinks the inputs so that Triton's interpreter can run them.

    elapsed   from the call on an idle GPU until the gradient is complete
    device    the time during which the GPU runs any kernel or copy of the call
    host      the time until the backward pass is queued, less that spent waiting for the GPU
    memory    the peak that torch allocates during the call, the gradient included
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple
from unittest.mock import patch

import torch
from batches import (
    BenchmarkBatch,
    generate_random_scores,
    get_compiler,
    load_wsj_graph,
    make_batch,
    run_forward_backward,
)
from common import measure_median_seconds
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from lfmmi_plugin import LFMMILoss

UNITS = ["Characters", "Phones", "500 pieces", "5,000 pieces", "Phone trigram"]
BATCH_SIZE, FRAME_COUNT, PEAK = 32, 375, 10


class Cost(NamedTuple):
    """The cost of one call, in milliseconds and megabytes."""

    elapsed: float
    device: float
    host: float
    memory: float


def synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def measure_cost(step: Callable[[], object], round_count: int) -> Cost:
    """Time `step` without the profiler, which slows the host, and then profile it."""
    waits, copy_to_host = [], Tensor.cpu

    def wait_and_copy(tensor: Tensor) -> Tensor:
        start = time.perf_counter()
        synchronize_device()
        waits.append(time.perf_counter() - start)
        return copy_to_host(tensor)

    def time_host() -> float:
        waits.clear()
        synchronize_device()
        start = time.perf_counter()
        step()
        return time.perf_counter() - start - sum(waits)

    (elapsed,) = measure_median_seconds(round_count, lambda _: (step(), synchronize_device()))
    with patch.object(Tensor, "cpu", wait_and_copy):
        host = statistics.median(time_host() for _ in range(round_count))
    device, memory = profile_device(step) if torch.cuda.is_available() else (torch.nan, torch.nan)
    return Cost(1e3 * elapsed, device, 1e3 * host, memory)


def profile_device(step: Callable[[], object], call_count: int = 8) -> tuple[float, float]:
    """Return the GPU's busy milliseconds per call, with overlaps counted once, and the peak MB."""
    synchronize_device()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(call_count):
            step()
            synchronize_device()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    busy_time = covered_until = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        busy_time += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return busy_time / 1e3 / call_count, (torch.cuda.max_memory_allocated() - allocated) / 1e6


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells), "|")


class Benchmark:
    def __init__(self, device: str, is_tiny: bool) -> None:
        self.device, self.is_tiny = device, is_tiny
        self.round_count = 1 if is_tiny else 40
        self.units = UNITS[:1] if is_tiny else UNITS

    def make_batches(self, units: str, batch_size: int, frame_count: int) -> list[BenchmarkBatch]:
        lexicon = get_compiler(units).lexicon
        lengths = [30] if self.is_tiny else [frame_count] * batch_size
        batch_count = 2 if len(lexicon.units) > 1000 else 8
        return [make_batch(lexicon, lengths, PEAK).move_to(self.device) for _ in range(batch_count)]

    def compare_losses(self) -> None:
        print("\n| Units | B, T | Elapsed (ms) | Device | Host | Memory (MB) ", end="")
        print("| CTC: elapsed | CTC: device | Ratio: elapsed | Ratio: device |\n|" + "---|" * 10)
        for units in self.units:
            self.compare_loss(units, BATCH_SIZE, FRAME_COUNT)
        if self.is_tiny:
            return
        for options in {"prefix_weight": 1.0}, {"ctc_weight": 1.0}:
            self.compare_loss("Phones", BATCH_SIZE, FRAME_COUNT, **options)
        for batch_size, frame_count in (4, 100), (128, 375), (8, 1500):
            self.compare_loss("Phones", batch_size, frame_count)
            self.compare_loss("500 pieces", batch_size, frame_count)

        graph = load_wsj_graph()
        scores = (
            generate_random_scores(graph, 128, 700, 3).detach().to(self.device).requires_grad_()
        )
        cost = measure_cost(lambda: run_forward_backward(graph, scores), 10)
        print_row("WSJ, denominator only", "128, 700", *cost[:3], round(cost.memory), *[""] * 4)

    def compare_loss(self, units: str, batch_size: int, frame_count: int, **options: float) -> None:
        loss = LFMMILoss(get_compiler(units), backend="triton", **options)
        batches = cycle(self.make_batches(units, batch_size, frame_count))
        lfmmi = measure_cost(lambda: next(batches).run_lfmmi_step(loss), self.round_count)
        ctc = measure_cost(lambda: next(batches).run_ctc_step(), self.round_count)
        ratios = lfmmi.elapsed / ctc.elapsed, lfmmi.device / ctc.device
        name, shape = ", ".join([units, *options]), f"{batch_size}, {frame_count}"
        print_row(name, shape, *lfmmi[:3], f"{lfmmi.memory:.0f}", *ctc[:2], *ratios)

    def compare_with_grid_barrier(self) -> None:
        """Time large bigrams in one launch. Call this last, because a faulty barrier would hang."""
        print("\nWith `USE_GRID_BARRIER`, in the columns of the first table:", flush=True)
        with patch("lfmmi_plugin.forward_backward.triton.bigram_pass.USE_GRID_BARRIER", True):
            for units in self.units[2:4]:
                self.compare_loss(units, BATCH_SIZE, FRAME_COUNT)

    def time_numerators(self) -> None:
        from lfmmi_plugin.forward_backward.triton.sparse_plan import get_device_graphs

        print("\n| Units | Building, packing and uploading a batch's numerators (ms) |\n|---|---|")
        for units in self.units:
            builder = get_compiler(units).token_numerators
            batches = cycle(self.make_batches(units, BATCH_SIZE, FRAME_COUNT))

            def prepare_numerators(_: int, builder=builder, batches=batches) -> None:
                transcripts = list(map(builder.encode_text, next(batches).texts))
                get_device_graphs(
                    builder.build_frame_graphs(transcripts), torch.device(self.device)
                )

            print_row(units, 1e3 * measure_median_seconds(self.round_count, prepare_numerators)[0])

    def compare_training_steps(self) -> None:
        """Time a bfloat16 Transformer with AdamW. The baseline's loss is the mean of the scores."""
        width, layer_count = (12, 1) if self.is_tiny else (768, 14)
        layer = nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True)
        encoder = nn.TransformerEncoder(layer, layer_count).to(self.device)
        millions = sum(parameter.numel() for parameter in encoder.parameters()) / 1e6
        print(
            f"\n| Units | Step of {millions:.0f}M parameters (ms) | With LF-MMI | With CTC ", end=""
        )
        print("| LF-MMI's share | CTC's share |\n|" + "---|" * 6)
        for units in self.units:
            baseline, *times = self.time_training_steps(encoder, width, units)
            fractions = (f"{1 - baseline / seconds:.1%}" for seconds in times)
            print_row(units, *(1e3 * seconds for seconds in (baseline, *times)), *fractions)

    def time_training_steps(self, encoder: nn.Module, width: int, units: str) -> list[float]:
        loss = LFMMILoss(get_compiler(units), backend="triton")
        network = nn.Sequential(encoder, nn.Linear(width, loss.compiler.num_outputs))
        optimizer = torch.optim.AdamW(network.to(self.device).parameters(), 1e-6, fused=True)
        batches = self.make_batches(units, BATCH_SIZE, FRAME_COUNT)
        features = torch.randn(*batches[0].scores.shape[:2], width, device=self.device)

        def create_step(
            criterion: Callable[[Tensor, BenchmarkBatch], Tensor],
        ) -> Callable[[int], None]:
            def run_step(index: int) -> None:
                with torch.autocast(self.device, torch.bfloat16):
                    scores = network(features).float().log_softmax(dim=2)
                criterion(scores, batches[index % len(batches)]).backward()
                optimizer.step()
                optimizer.zero_grad()
                synchronize_device()

            return run_step

        return measure_median_seconds(
            self.round_count // 2 + 1,
            create_step(lambda scores, _: scores.mean()),
            create_step(lambda scores, batch: loss(scores, batch.lengths, batch.texts).loss),
            create_step(
                lambda scores, batch: nn.functional.ctc_loss(
                    scores.transpose(0, 1), batch.targets, batch.lengths, batch.target_lengths
                )
            ),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    is_tiny, has_gpu = parser.parse_args().tiny, torch.cuda.is_available()
    if not has_gpu and not is_tiny:
        sys.exit("This benchmark requires a CUDA device, but torch.cuda.is_available() is False.")
    random.seed(0)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, torch {torch.__version__}")
    benchmark = Benchmark("cuda" if has_gpu else "cpu", is_tiny)
    benchmark.compare_losses()
    benchmark.time_numerators()
    benchmark.compare_training_steps()
    benchmark.compare_with_grid_barrier()


if __name__ == "__main__":
    main()
