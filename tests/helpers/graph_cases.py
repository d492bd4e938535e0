"""Small graphs, their files, and comparisons with the oracle."""

import torch
from oracles import (
    assert_gradients_close,
    assert_values_close,
    compute_forward_scores,
    make_all_states_final,
)

from lfmmi_plugin import Graph


def get_total_scores(lattices):
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)


ONE_TOKEN_ARCS = [(0, 0, 0, 0.0), (0, 1, 1, 0.0), (1, 1, 1, 0.0), (1, 2, 0, 0.0), (2, 2, 0, 0.0)]


def generate_random_graph(rng, weight_std=1.0):
    state_count = rng.randint(1, 20)
    arcs = [
        (
            rng.randrange(state_count),
            rng.randrange(state_count),
            rng.randrange(4),
            rng.gauss(0, weight_std),
        )
        for _ in range(rng.randint(1, 4 * state_count))
    ]
    finals = {state: rng.gauss(0, weight_std) for state in range(state_count) if rng.random() < 0.4}
    return arcs, finals, arcs[0][0]


def compare_with_reference(compute_scores, scores, lengths, arcs, finals, start=0):
    """Compare the total scores, and their gradient for a random `grad_output`, with the oracle."""
    input_scores = scores.clone().requires_grad_()
    result = compute_scores(input_scores, lengths, Graph.from_arcs(arcs, finals, start))
    total_scores = torch.stack([result.ended, result.ongoing], dim=1)
    grad_output = torch.randn_like(total_scores)
    total_scores.backward(grad_output)
    for row, length in enumerate(lengths):
        frames = scores[row].double().requires_grad_()
        expected = compute_forward_scores(
            frames[:length], arcs, [finals, make_all_states_final(arcs)], start
        )
        expected = expected[:, torch.arange(len(frames)).clamp(max=length - 1)]
        expected.backward(grad_output[row])
        assert_values_close(total_scores[row], expected)
        assert_values_close(result.total[row], expected[0, -1])
        assert_gradients_close(input_scores.grad[row], frames.grad)


def stack_curves(result):
    curves = result.curves
    return torch.stack([curves.ended, curves.on_track, curves.predictive], dim=1)


TRANSDUCER = "2 0 1 7 0.5\n2 2 2 0\n0 1 3 1 1.25\n0\n1 0 1 1 -2\n1 1 2 2\n1 0.75\n"


ACCEPTOR = "2 0 1 0.5\n2 2 2\n0 1 3 1.25\n0\n1 0 1 -2\n1 1 2\n1 0.75\n"


def write_binary_fst(tmp_path, fst_type="vector", with_symbols=False):
    import kaldifst  # Imported lazily, because `make test-gpu` runs without it.

    fst = kaldifst.compile(TRANSDUCER, keep_state_numbering=True)
    if with_symbols:
        table = kaldifst.SymbolTable()
        for name in "<eps>", "a", "b", "c":
            table.add_symbol(name)
        fst.input_symbols = fst.output_symbols = table
    (kaldifst.StdConstFst(fst) if fst_type == "const" else fst).write(str(tmp_path / "graph.fst"))
    return tmp_path / "graph.fst"
