"""Helpers that compare the Triton and CPU backends, and graphs with unbalanced degrees."""

import numpy as np
import torch
from oracles import assert_gradients_close, assert_values_close

from lfmmi_plugin import Graph, GraphCompiler, Lexicon, prefix_scores
from lfmmi_plugin.forward_backward.backends import compute_total_scores
from lfmmi_plugin.graphs.arcs import Arcs
from lfmmi_plugin.graphs.batch import pack_graphs

# Monkeypatch targets that force checkpoints, a launch per step, and the barrier across programs.
HISTORY_LIMIT_TARGET = "lfmmi_plugin.forward_backward.triton.sparse_pass.get_history_limit"
MAX_RESIDENT_SLOTS = "lfmmi_plugin.forward_backward.triton.sparse_plan.MAX_RESIDENT_SLOTS"
USE_GRID_BARRIER = "lfmmi_plugin.forward_backward.triton.bigram_pass.USE_GRID_BARRIER"


def compute_values_and_gradient(scores, lengths, graph_sets, backend):
    """Return all total scores and the gradient for a fixed mixed-sign `grad_output`, on the CPU."""
    scores = scores.detach().requires_grad_()
    packed = [
        pack_graphs(graph_set) if type(graph_set) is list else graph_set for graph_set in graph_sets
    ]
    total_scores = compute_total_scores(scores, np.array(lengths), packed, None, backend)
    values = torch.cat([graph_set.curves for graph_set in total_scores])
    assert values.device == scores.device
    grad_output = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    values.backward(grad_output.to(values))
    return values.detach().cpu(), scores.grad.cpu()


def compare_with_cpu(scores, lengths, graph_sets, device):
    values, gradient = compute_values_and_gradient(scores.to(device), lengths, graph_sets, "triton")
    expected_values, expected_gradient = compute_values_and_gradient(
        scores, lengths, graph_sets, "cpu"
    )
    assert_values_close(values, expected_values)
    assert_gradients_close(gradient, expected_gradient)
    assert gradient.any()


def compare_training_gradient(graph, scores, lengths, device, gradient_scale=1.0):
    """Compare the backends for a positive output gradient on both curves, padding included."""
    weights = torch.rand(2, *scores.shape[:2], generator=torch.Generator().manual_seed(0))
    weights = weights.double() * gradient_scale / scores.shape[1]
    results = []
    for leaf, backend in (scores.to(device), "triton"), (scores.double(), "cpu"):
        leaf = leaf.detach().requires_grad_()
        result = prefix_scores(leaf, lengths, graph, backend=backend)
        curves = torch.stack([result.ended, result.ongoing]).cpu()
        results.append((curves, *torch.autograd.grad(curves, leaf, weights)))
    assert_values_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1].cpu(), results[1][1])


def assert_identical(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def build_bigram_compiler(token_count, blank=0, **options):
    """Return a bigram compiler with one unit per word, and the blank at unit index `blank`."""
    rng, names = np.random.default_rng(0), [f"t{index}" for index in range(token_count)]
    units = [*names[:blank], "<blk>", *names[blank:]]
    lexicon = Lexicon({name: [[name]] for name in names}, units=units, blank=blank)
    ranks = (token_count * rng.random((100, 30)) ** 3).astype(int)
    texts = [" ".join(names[rank] for rank in row) for row in ranks]
    return GraphCompiler.from_texts(texts, lexicon=lexicon, **options)


def build_skewed_graph(state_count, epsilon_count, arc_count, unit_count=5):
    """Return a graph in which a few nodes have most arcs, and the epsilon states form a chain."""
    rng, node_count = np.random.default_rng(0), state_count + epsilon_count
    src, dst = (
        rng.permutation(node_count)[(node_count * rng.random(arc_count) ** 5).astype(int)]
        for _ in "sd"
    )
    is_allowed = (dst > 0) & ((src < state_count) | (dst < state_count) | (src < dst))
    chain, non_start_states = np.arange(state_count, node_count), np.arange(1, state_count)
    arcs = Arcs.from_parts(
        (src[is_allowed], dst[is_allowed], rng.normal(-3, 1, is_allowed.sum())),
        (0, rng.choice(non_start_states, 50), 0.0),
        (non_start_states, non_start_states, -1.0),
        (chain[:-1], chain[1:], 0.0),
    )
    finals, completions = np.where(
        rng.random((2, state_count)) < 0.5, rng.normal(size=(2, state_count)), -np.inf
    )
    return Graph(
        rng.integers(unit_count, size=state_count, dtype=np.int32),
        arcs,
        finals,
        completions,
        epsilon_count,
    )
