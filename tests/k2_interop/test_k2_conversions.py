"""Graphs and lattices to and from k2, checked by k2's own algorithms."""

import doctest
import math
import random
import re
from pathlib import Path

import pytest
import torch
from conftest import get_k2_skip_reason
from graph_cases import generate_random_graph, get_total_scores
from lattice_cases import SCALES, generate_random_arcs
from oracles import BackoffLMOracle, assert_nearly_equal, assert_values_close, generate_random_arpa

from lfmmi_plugin import Graph, Lattice, NgramLM, k2_lattices, prefix_scores

if not get_k2_skip_reason():
    import k2

pytestmark = pytest.mark.k2

WORDS = {1: "a", 2: "b", 3: "c"}


def to_fsa_vec(fsa):
    return k2.create_fsa_vec([fsa])


def parse_acceptor(lines):
    return k2.Fsa.from_str(lines.replace("; ", "\n"))


def set_scores(fsa, scores):
    fsa.scores = torch.tensor(scores)
    return fsa


def decode_lattices(graph, scores):
    segments = [[row, 0, scores.shape[1]] for row in range(len(scores))]
    dense = k2.DenseFsaVec(scores, torch.tensor(segments, dtype=torch.int32))
    return k2.intersect_dense(k2.create_fsa_vec([k2.arc_sort(graph)] * len(scores)), dense, 1e4)


def find_k2_best_path(fsa, words):
    """Return the words and the score of k2's shortest path through `fsa`."""
    path = k2.shortest_path(to_fsa_vec(fsa), use_double_scores=True)
    word_ids = path.aux_labels if torch.is_tensor(path.aux_labels) else path.aux_labels.values
    return [words[i] for i in word_ids.tolist() if i > 0], path.scores.sum().item()


def find_best_path(lattice):
    hypothesis = lattice.best_path()
    return hypothesis.words, pytest.approx(hypothesis.am_score + hypothesis.lm_score, abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_graph_round_trip_preserves_scores(seed):
    graph = Graph.from_arcs(*generate_random_graph(random.Random(seed)))
    scores = torch.randn(1, 6, 4)
    expected = prefix_scores(scores, [6], graph)
    assert_values_close(get_total_scores(decode_lattices(graph.to_k2(), scores)), expected.total)
    restored = prefix_scores(scores, [6], Graph.from_k2(graph.to_k2()))
    assert_values_close(restored.ended, expected.ended)
    assert_values_close(restored.ongoing, expected.ongoing)


def test_k2_ctc_graph_matches_torch_ctc_loss():
    scores, tokens = torch.randn(1, 9, 4).log_softmax(-1), [1, 3, 3]
    total = prefix_scores(scores, [9], Graph.from_k2(k2.ctc_graph([tokens]))).total
    loss = torch.nn.functional.ctc_loss(scores[0], torch.tensor(tokens), (9,), (3,), 0, "sum")
    assert_values_close(total, -loss[None])


def test_final_arcs_of_one_state_are_summed():
    graph = Graph.from_k2(parse_acceptor("0 1 0 0; 1 2 -1 0; 1 2 -1 0; 2"))
    assert_nearly_equal(prefix_scores(torch.zeros(1, 1, 1), [1], graph).total, [math.log(2)])


@pytest.mark.parametrize("seed", range(10))
def test_lattice_round_trip_preserves_arcs(seed):
    lattice = Lattice.from_arcs(generate_random_arcs(seed), start=50, end=51)
    fsa = lattice.to_k2(**SCALES)
    assert get_total_scores(to_fsa_vec(fsa)).item() == pytest.approx(
        lattice.total_score(**SCALES), abs=1e-5
    )
    posteriors = to_fsa_vec(fsa).get_arc_post(True, True).exp()
    assert posteriors[:-1].tolist() == pytest.approx(lattice.arc_posteriors(**SCALES), abs=1e-5)
    assert find_k2_best_path(fsa, fsa.aux_labels_sym)[0] == lattice.best_words(**SCALES)
    for original, restored in zip(
        lattice.arcs, Lattice.from_k2(lattice.to_k2()).arcs[:-1], strict=True
    ):
        assert restored == pytest.approx(original, abs=1e-6)


def test_pruning_matches_k2_on_small_example():
    fsa = parse_acceptor("0 1 1 0.2; 0 1 2 0.1; 1 2 2 0.1; 1 2 3 0.2; 2 3 -1 0; 3")
    assert k2.prune_on_arc_post(to_fsa_vec(fsa), 0.5, True).labels.tolist() == [1, 3, -1]
    assert [arc.word for arc in Lattice.from_k2(fsa, WORDS).prune(0.5).arcs] == ["a", "c", "!NULL"]


@pytest.mark.parametrize("threshold", [1e-4, 1e-2, 0.05])
def test_pruning_matches_k2_on_random_lattices(threshold):
    lattices = decode_lattices(k2.ctc_topo(3), 3 * torch.randn(4, 12, 4))
    pruned = k2.prune_on_arc_post(lattices, threshold, True)
    for row in range(4):
        unpruned = Lattice.from_k2(lattices[row], WORDS)
        assert unpruned.prune(threshold).num_arcs < unpruned.num_arcs
        assert unpruned.prune(threshold).arcs == Lattice.from_k2(pruned[row], WORDS).arcs


def build_bigram_fsa(lm):
    """Return `lm` as an Fsa with an arc for every word pair, so that it has no back-off arcs."""
    lines = [
        f"{state} {4 if word_id < 0 else word_id} {word_id} "
        f"{math.log(lm.compute_probability([previous_word], word))}"
        for state, previous_word in enumerate(["<s>", *WORDS.values()])
        for word_id, word in [*WORDS.items(), (-1, "</s>")]
    ]
    return k2.arc_sort(parse_acceptor("; ".join([*lines, "4"])))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_token_lattice_rescoring_matches_k2(write, seed, ragged):
    """Most arcs of the lattice have no word, and its scores include a first-pass LM."""
    rng = random.Random(seed)
    arpa = generate_random_arpa(rng, list(WORDS.values()), 2)
    graph = k2.ctc_topo(3)
    graph.scores = -torch.rand(graph.num_arcs)
    graph.lm_scores = graph.scores.clone()
    if ragged:
        graph.convert_attr_to_ragged_("aux_labels")
    fsa = decode_lattices(graph, 2 * torch.randn(2, 25, 4))[1]
    lattice = Lattice.from_k2(fsa, WORDS)
    assert find_best_path(lattice) == find_k2_best_path(fsa, WORDS)

    fsa.scores = fsa.scores - fsa.lm_scores
    words = k2.arc_sort(k2.invert(fsa))
    composed = k2.intersect(
        words, k2.add_epsilon_self_loops(build_bigram_fsa(BackoffLMOracle(arpa))), False
    )
    composed = k2.top_sort(k2.connect(composed))
    composed.aux_labels = composed.labels.clone()
    rescored = lattice.rescore(NgramLM.from_arpa(write(arpa)))
    assert find_best_path(rescored) == find_k2_best_path(composed, WORDS)
    assert rescored.total_score() == pytest.approx(
        get_total_scores(to_fsa_vec(composed)).item(), abs=1e-4
    )
    assert len({hypothesis.text for hypothesis in rescored.nbest(50)}) == 50


def test_from_k2_converts_multi_word_and_epsilon_arcs():
    fsa = parse_acceptor("0 1 5 -1; 0 1 6 -2; 0 2 7 -9; 1 2 8 -0.5; 2 3 -1 -0.25; 3")
    fsa.aux_labels = k2.RaggedTensor([[1, 0, 2, 3], [], [2, 2], [0], [1, -1]])
    hypotheses = Lattice.from_k2(fsa, WORDS).nbest(5)
    assert [(h.text, h.am_score) for h in hypotheses] == [
        ("a b c a", -1.75),
        ("a", -2.75),
        ("b b a", -9.25),
    ]


def test_word_times_are_multiples_of_frame_shift():
    scores = 9.0 * torch.nn.functional.one_hot(torch.tensor([[0, 1, 1, 0, 0, 3]]), 4)
    lattices = decode_lattices(k2.ctc_topo(3), scores)
    assert Lattice.from_k2(lattices, WORDS, frame_shift=0.5).best_path().times == [
        (0.5, 1),
        (2.5, 3),
    ]
    assert math.isnan(Lattice.from_k2(lattices, WORDS).best_path().times[0][0])


def test_from_k2_accepts_unsorted_states_and_minus_infinity_arcs():
    fsa = parse_acceptor("0 2 1 -1; 0 2 3 0; 1 3 -1 0; 2 1 2 -1; 3")
    fsa.lm_scores = torch.tensor([-0.5, -math.inf, 0, 0])
    fsa.scores = fsa.scores + fsa.lm_scores
    hypothesis = Lattice.from_k2(fsa, WORDS).best_path()
    assert (hypothesis.text, hypothesis.am_score, hypothesis.lm_score) == ("a b", -2, -0.5)
    with pytest.raises(ValueError, match="top_sort"):
        Lattice.from_k2(fsa, WORDS, frame_shift=0.04)
    fsa.lm_scores = torch.full((4,), math.nan)
    with pytest.raises(ValueError, match="lm_scores contains NaN"):
        Lattice.from_k2(fsa, WORDS)


def test_conversions_use_explicit_symbol_table():
    lattice = Lattice.from_arcs([(0, 1, "b", 0.0, 0.0), (1, 2, "</s>", 0.0, 0.0)])
    table = k2.SymbolTable.from_str("<eps> 0\na 1\nb 7")
    assert (
        lattice.to_k2(table).labels.tolist()
        == lattice.to_k2({"b": 7}).labels.tolist()
        == [7, 0, -1]
    )
    assert Lattice.from_k2(lattice.to_k2({"b": 7}), table).best_words() == ["b"]
    for words, message in ({"a": 1}, "no entry 'b'"), ({"b": 0}, "ids must be from 1"):
        with pytest.raises(ValueError, match=message):
            lattice.to_k2(words)


@pytest.mark.parametrize(
    ("build_fsa", "words", "message"),
    [
        (lambda: "0 1 -1 0", WORDS, "must be a k2.Fsa"),
        (lambda: k2.linear_fsa([[1], [2]]), WORDS, r"vector of 2 .* fsa\[0\]"),
        (
            lambda: decode_lattices(k2.linear_fsa([1, 1]), torch.zeros(1, 1, 2)),
            WORDS,
            "no path reached",
        ),
        (lambda: k2.linear_fsa([1]), None, "Pass words"),
        (lambda: k2.linear_fsa([4]), WORDS, "no entry 4"),
        (lambda: k2.linear_fsa([1]), {"a": 1}, "ids to words"),
        (lambda: k2.ctc_topo(2), WORDS, "cycle"),
        (lambda: set_scores(k2.linear_fsa([1]), [math.inf, 0]), WORDS, r"arc 0 .* \+inf"),
    ],
)
def test_from_k2_rejects_invalid_fsas(build_fsa, words, message):
    with pytest.raises(ValueError, match=message):
        Lattice.from_k2(build_fsa(), words)


def test_k2_manual_examples_run(compiler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = 9.0 * torch.nn.functional.one_hot(torch.tensor([[2, 4, 0, 3, 4]]), 5)
    graph = k2.ctc_topo(4)
    torch.save(graph.as_dict(), "HP.pt")
    Path("words.txt").write_text("<eps> 0\nA 1\nG 2\nN 3\nO 4\n")
    compiler.token_lm.to_arpa("4gram.arpa.gz")
    namespace = {"compiler": compiler, "scores": scores, "lengths": [5], "texts": ["go no"]}
    namespace["lattices"] = decode_lattices(graph, scores)
    manual = (Path(__file__).parents[2] / "docs/k2.md").read_text(encoding="utf-8")
    for example in re.findall("```python\n(.*?)```", manual, re.DOTALL):
        exec(example, namespace)
    assert_values_close(
        namespace["log_posterior"], namespace["loss"](scores, [5], ["go no"]).log_posterior
    )
    assert_values_close(namespace["result"].total, scores.logsumexp(dim=2).sum(dim=1))
    assert namespace["best"].text == "G O N O"


@pytest.mark.parametrize("function", [Graph.from_k2, k2_lattices])
def test_k2_docstring_examples_pass(function):
    text = function.__doc__.replace("# doctest: +SKIP", "")
    namespace = {"torch": torch, "Graph": Graph, "k2_lattices": k2_lattices}
    examples = doctest.DocTestParser().get_doctest(text, namespace, function.__name__, None, None)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted
    assert not result.failed
