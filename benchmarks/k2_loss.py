"""The loss against k2, forward and backward. It runs in the environment of `make test-k2`.

k2 runs at beam 8, by the faster of `intersect_dense` and `intersect_dense_pruned` with icefall's
settings. Its graphs are precomputed, and it computes no curves. Where it needs a smaller batch,
times are compared per utterance.
"""

import random

import k2
import torch
from batches import (
    build_compiler,
    build_subword_lexicon,
    generate_random_scores,
    load_phone_lexicon,
    load_wsj_graph,
    make_batch,
    run_forward_backward,
)
from common import describe_machine, measure_median_seconds

from lfmmi_plugin import Graph, GraphCompiler, LFMMILoss, prefix_scores

BEAM = 8.0


def build_dense_fsa(
    scores: torch.Tensor, segments: list[tuple[int, int, int]] | None = None
) -> k2.DenseFsaVec:
    full_segments = [(row, 0, scores.shape[1]) for row in range(len(scores))]
    return k2.DenseFsaVec(scores, torch.tensor(segments or full_segments, dtype=torch.int32))


def compute_total_scores(lattices: k2.Fsa) -> torch.Tensor:
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)


def time_k2(
    denominator: Graph, numerators: list[Graph], scores: torch.Tensor, round_count: int
) -> tuple[float, float]:
    """Return the seconds of k2's faster intersection, and its mean denominator error in nats."""
    shared = k2.create_fsa_vec([denominator.to_k2()])
    copies = k2.index_fsa(shared, torch.zeros(len(scores), dtype=torch.int32))
    numerator_fsas = (
        k2.create_fsa_vec([graph.to_k2() for graph in numerators]) if numerators else None
    )
    denominator_scores = {}

    def run_step(pruned: bool) -> None:
        frames = build_dense_fsa(scores)
        if pruned:
            lattices = k2.intersect_dense_pruned(shared, frames, 20.0, BEAM, 30, 10_000)
        else:
            lattices = k2.intersect_dense(copies, frames, BEAM)
        loss = denominator_scores[pruned] = compute_total_scores(lattices)
        if numerator_fsas is not None:
            loss = loss - compute_total_scores(k2.intersect_dense(numerator_fsas, frames, BEAM))
        torch.autograd.grad(loss.sum(), scores)

    seconds = measure_median_seconds(
        round_count, lambda _: run_step(False), lambda _: run_step(True)
    )
    exact = prefix_scores(scores, [scores.shape[1]] * len(scores), denominator).total
    return min(seconds), float((denominator_scores[seconds[1] < seconds[0]] - exact).mean())


def print_row(
    label: str,
    batch_size: int,
    lfmmi_seconds: float,
    k2_batch_size: int,
    k2_seconds: float,
    error: float,
) -> None:
    ratio = k2_seconds / k2_batch_size / (lfmmi_seconds / batch_size)
    times = (
        f"{lfmmi_seconds * 1e3:.2f} (B={batch_size}) | {k2_seconds * 1e3:.1f} (B={k2_batch_size})"
    )
    print(f"| {label} | {times} | {ratio:.1f} | {error:.2f} |", flush=True)


def compare_losses(
    label: str,
    compiler: GraphCompiler,
    batch_size: int,
    frame_count: int,
    peak: float,
    k2_batch_size: int,
) -> None:
    loss, round_count = LFMMILoss(compiler), 7 if frame_count > 50 else 50
    batches = [
        make_batch(compiler.lexicon, [frame_count] * batch_size, peak)
        for _ in range(round_count + 1)
    ]
    (lfmmi_seconds,) = measure_median_seconds(
        round_count, lambda n: batches[n].run_lfmmi_step(loss)
    )
    numerators = list(map(compiler.numerator, batches[0].texts[:k2_batch_size]))
    scores = batches[0].scores[:k2_batch_size].detach().requires_grad_()
    k2_result = time_k2(
        compiler.denominator, numerators, scores, 1 if frame_count > 50 else round_count
    )
    print_row(f"{label}, T={frame_count}", batch_size, lfmmi_seconds, k2_batch_size, *k2_result)


def compare_curves(compiler: GraphCompiler) -> None:
    """Time k2's forward pass on every 15th prefix of one utterance, and extrapolate to all."""
    loss, batch = LFMMILoss(compiler), make_batch(compiler.lexicon, [375] * 32, 10)
    fsas = [
        k2.create_fsa_vec([g.to_k2()])
        for g in (compiler.numerator(batch.texts[0]), compiler.denominator)
    ]
    scores = batch.scores[:1].detach()

    def intersect_prefixes(_: int) -> None:
        for frame_count in range(8, 375, 15):
            for fsa in fsas:
                compute_total_scores(
                    k2.intersect_dense(fsa, build_dense_fsa(scores, [(0, 0, frame_count)]), BEAM)
                )

    lfmmi_seconds, k2_seconds = measure_median_seconds(
        3, lambda _: batch.run_lfmmi_step(loss), intersect_prefixes
    )
    print_row(
        "All curves, against one intersection per prefix",
        32,
        lfmmi_seconds,
        1,
        15 * k2_seconds,
        float("nan"),
    )


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    bigram = build_compiler(load_phone_lexicon())
    print(describe_machine())
    print(
        "| Work | Ours (ms) | k2 (ms) | Times faster | k2's error (nats) |\n|---|---|---|---|---|"
    )
    compare_losses("Phone bigram, peaked", bigram, 32, 375, 10, 32)
    compare_losses("Phone bigram, flat start", bigram, 32, 375, 0, 4)
    compare_losses(
        "Word-piece bigram, V=500", build_compiler(build_subword_lexicon(500)), 32, 375, 10, 2
    )
    compare_losses("Phone bigram", bigram, 1, 50, 10, 1)
    compare_losses("Phone bigram", bigram, 3, 50, 10, 3)
    compare_curves(bigram)

    graph = load_wsj_graph()
    scores = generate_random_scores(graph, 128, 700)
    (lfmmi_seconds,) = measure_median_seconds(3, lambda _: run_forward_backward(graph, scores))
    print_row(
        "WSJ trigram, T=700",
        128,
        lfmmi_seconds,
        2,
        *time_k2(graph, [], scores[:2].detach().requires_grad_(), 1),
    )


if __name__ == "__main__":
    main()
