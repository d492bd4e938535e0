"""Lattice algorithms, compared with an enumeration of all paths."""

import dataclasses
import math
import random
from collections import defaultdict

import kaldialign
import numpy as np
import pytest
from lattice_cases import (
    BACKOFF_ARPA,
    SCALES,
    build_lattice,
    enumerate_lattice_paths,
    enumerate_paths,
    generate_random_arcs,
)
from oracles import BackoffLMOracle, generate_random_arpa

from lfmmi_plugin import Lattice, NgramLM

SEEDS = range(40)


def get_words(path):
    return [arc[2] for arc in path if arc[2] not in ("!NULL", "<s>", "</s>")]


def compute_path_score(path):
    return sum(0.7 * arc[3] + 1.6 * arc[4] for arc in path) - 0.4 * len(get_words(path))


def summarise_path(path):
    return (
        get_words(path),
        pytest.approx(sum(a[3] for a in path)),
        pytest.approx(sum(a[4] for a in path)),
    )


def summarise_hypothesis(hypothesis):
    return hypothesis.words, hypothesis.am_score, hypothesis.lm_score


def select_best_per_sequence(paths):
    best = {}
    for path in sorted(paths, key=compute_path_score, reverse=True):
        best.setdefault(tuple(get_words(path)), path)
    return list(best.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_best_path_and_nbest_equal_enumeration(seed):
    lattice = build_lattice(generate_random_arcs(seed))
    expected = select_best_per_sequence(enumerate_paths(generate_random_arcs(seed), 50, 51))
    assert summarise_hypothesis(lattice.best_path(**SCALES)) == summarise_path(expected[0])
    assert lattice.with_scales(**SCALES).best_words() == get_words(expected[0])
    for n in 1, 3, 1000:
        assert list(map(summarise_hypothesis, lattice.nbest(n, **SCALES))) == list(
            map(summarise_path, expected[:n])
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_arc_posteriors_equal_enumeration(seed):
    lattice = build_lattice(generate_random_arcs(seed))
    paths = enumerate_paths(generate_random_arcs(seed), 50, 51)
    total, expected = sum(math.exp(compute_path_score(path)) for path in paths), defaultdict(float)
    for path in paths:
        for arc in path:
            expected[arc[3]] += math.exp(compute_path_score(path)) / total
    assert lattice.total_score(**SCALES) == pytest.approx(math.log(total))
    arc_posteriors = zip(lattice.arcs, lattice.arc_posteriors(**SCALES), strict=True)
    assert {arc.am_score: p for arc, p in arc_posteriors} == pytest.approx(expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_oracle_path_minimises_edit_distance(seed):
    lattice = build_lattice(generate_random_arcs(seed))
    paths = enumerate_paths(generate_random_arcs(seed), 50, 51)
    reference = random.Random(seed).choices("abc", k=seed % 6)

    def count_errors(symbols):
        return kaldialign.edit_distance(reference, list(symbols))["total"]

    expected = min(
        paths, key=lambda path: (count_errors(get_words(path)), -compute_path_score(path))
    )
    assert summarise_hypothesis(lattice.oracle(" ".join(reference), **SCALES)) == summarise_path(
        expected
    )
    assert count_errors(lattice.spelled().oracle(reference).words) == min(
        count_errors("".join(get_words(p))) for p in paths
    )
    assert lattice.spelled().total_score() == pytest.approx(lattice.total_score())


@pytest.mark.filterwarnings("ignore:.*scored as <unk>")
@pytest.mark.parametrize("seed", SEEDS)
def test_rescoring_assigns_conditional_probability_to_every_arc(write, seed):
    arpa = generate_random_arpa(random.Random(seed), ["a", "b", "<unk>"], order=1 + seed % 4)
    arcs = generate_random_arcs(seed, ["a", "b", "zebra", "!NULL", "[NOISE]", "<s>", "</s>"])
    lattice, lm = build_lattice(arcs), BackoffLMOracle(arpa)
    rescored = lattice.rescore(write(arpa))

    def list_acoustic_scores(paths):
        return sorted((round(sum(arc[3] for arc in path), 9), get_words(path)) for path in paths)

    assert list_acoustic_scores(enumerate_lattice_paths(rescored)) == list_acoustic_scores(
        enumerate_paths(arcs, 50, 51)
    )
    for path in enumerate_lattice_paths(rescored):
        history, non_word_scores = ["<s>"], []
        for arc in path:
            if arc.word in ("a", "b", "zebra"):
                history.append(arc.word.replace("zebra", "<unk>"))
                assert arc.lm_score == pytest.approx(
                    math.log(lm.compute_probability(history[:-1], history[-1]))
                )
            elif arc.lm_score:
                non_word_scores.append(arc.lm_score)
        assert non_word_scores == pytest.approx([math.log(lm.compute_probability(history, "</s>"))])
    assert rescored.rescore(write(arpa)).total_score() == pytest.approx(rescored.total_score())
    assert (rescored.pruned, lattice.arcs) == (0, build_lattice(arcs).arcs)


def test_rescoring_matches_back_off_example(write):
    lm_scores = [x * math.log(10) for x in (-0.85387, -0.69897, -1)]
    lattice = Lattice.from_arcs(
        [(i, i + 1, w, 0, lm_scores[i]) for i, w in enumerate(["b", "a", "!NULL"])]
    )
    rescored = lattice.rescore(write(BACKOFF_ARPA))
    assert [arc.lm_score / math.log(10) for arc in rescored.arcs] == pytest.approx(
        [-0.1549, -1.39794, -1]
    )
    for variant in lattice, rescored:
        assert variant.best_path().lm_score / math.log(10) == pytest.approx(-2.55284)


def test_rescoring_warns_on_letter_case_mismatch():
    with pytest.warns(UserWarning, match="1 of the lattice's 1 words .* 'GO'"):
        Lattice.from_arcs([(0, 1, "GO", 0, 0)]).rescore(NgramLM.estimate([["go", "<unk>"]], 1))


def test_rescoring_rejects_oov_words_and_skips_fillers(write):
    lattice = Lattice.from_arcs([(0, 1, "b", 0, 0), (1, 2, "um", 0, -3)])
    with pytest.raises(ValueError, match="'um' is not in the language model"):
        lattice.rescore(write(BACKOFF_ARPA))
    best = lattice.rescore(write(BACKOFF_ARPA), fillers=["um"]).best_path()
    assert (best.words, best.lm_score) == (["b", "um"], pytest.approx(-0.25181 * math.log(10)))


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_nbest_rescoring_replaces_lm_scores(seed):
    lattice = build_lattice(generate_random_arcs(seed)).with_scales(**SCALES)
    expected = [
        (get_words(path), sum(arc[3] for arc in path), -2.0 * len(get_words(path)))
        for path in select_best_per_sequence(enumerate_paths(generate_random_arcs(seed), 50, 51))[
            :4
        ]
    ]
    expected.sort(key=lambda x: -(0.7 * x[1] + 1.6 * x[2] - 0.4 * len(x[0])))
    actual = lattice.rescore_nbest(lambda sentence: -2.0 * len(sentence), 4).nbest(9)
    assert list(map(summarise_hypothesis, actual)) == [
        (w, pytest.approx(am), lm) for w, am, lm in expected
    ]


def test_pruning_removes_arcs_below_threshold():
    arcs = [(0, 1, "1", 0.2, 0), (0, 1, "2", 0.1, 0), (1, 2, "2", 0.1, 0), (1, 2, "3", 0.2, 0)]
    assert [arc.word for arc in Lattice.from_arcs(arcs).prune(0.5).arcs] == ["1", "3"]


@pytest.mark.parametrize("seed", SEEDS)
def test_pruning_keeps_the_best_path(seed):
    lattice = build_lattice(generate_random_arcs(seed)).with_scales(**SCALES)
    best = max(enumerate_lattice_paths(lattice), key=compute_path_score)
    surviving_arcs = [
        a
        for a, p in zip(lattice.arcs, lattice.arc_posteriors(), strict=True)
        if p >= 0.1 or a in best
    ]
    expected = {
        arc[2:]
        for path in enumerate_paths(surviving_arcs, 0, lattice.num_nodes - 1)
        for arc in path
    }
    assert {arc[2:] for arc in lattice.prune(0.1).arcs} == expected
    for max_arcs in 1, 4, 7:
        for pruned in lattice.prune(max_arcs=max_arcs), lattice.prune(1.0):
            assert pruned.num_arcs <= max(max_arcs, len(best))
            assert summarise_hypothesis(pruned.best_path()) == summarise_path(best)


def build_confusion_network(slot_count, words_per_slot, noise):
    rng = random.Random(0)
    return Lattice.from_arcs(
        (i, i + 1, f"w{j}", noise * rng.random(), 0.0)
        for i in range(slot_count)
        for j in range(words_per_slot)
    )


@pytest.mark.parametrize("noise", [0.0, 5.0])
@pytest.mark.parametrize("max_arcs", [1, 5000])
def test_rescoring_respects_max_arcs_and_logs_pruning(caplog, noise, max_arcs):
    rng, lattice = random.Random(0), build_confusion_network(40, 30, noise)
    lm = NgramLM.estimate([[f"w{rng.randrange(30)}" for _ in range(20_000)]], 4)
    rescored = lattice.rescore(lm, max_arcs=max_arcs)
    assert min(max_arcs, 100) <= rescored.num_arcs <= max(max_arcs, 41)
    assert 0 < rescored.pruned < 1
    assert "Pruned" in caplog.text
    oracle_path = rescored.oracle(lattice.best_words())
    assert (oracle_path.words, oracle_path.lm_score) == (
        lattice.best_words(),
        pytest.approx(lm.score(oracle_path.words)),
    )


def test_nbest_returns_distinct_sequences_when_all_paths_tie():
    assert (
        len({hypothesis.text for hypothesis in build_confusion_network(200, 20, noise=0).nbest(50)})
        == 50
    )


@pytest.mark.parametrize("times", [{0: 0.0, 1: 0.3, 2: 0.4, 3: 1.0}, None])
def test_confidences_sum_alignments_of_the_same_word(times):
    arcs = [(0, 1, "a", 0.5), (0, 2, "a", 0.3), (0, 2, "e", 0.2), (1, 3, "b", 1), (2, 3, "c", 1)]
    best = Lattice.from_arcs(
        [(*arc[:3], math.log(arc[3]), 0) for arc in arcs], times=times
    ).best_path()
    assert best.confidences == pytest.approx([0.8, 0.5])
    np.testing.assert_equal(best.times, [(0, 0.3), (0.3, 1)] if times else [(math.nan,) * 2] * 2)


@pytest.mark.parametrize("seed", range(5))
def test_scale_arguments_rank_paths_without_changing_default_scales(seed):
    lattice = build_lattice(generate_random_arcs(seed))
    scaled = lattice.with_scales(**SCALES)
    lm = NgramLM.estimate([hypothesis.words for hypothesis in lattice.nbest(1000)], 2)
    assert lattice.to_dot(**SCALES) == scaled.to_dot()
    for method in (
        lambda x, **scales: x.prune(0.2, **scales),
        lambda x, **scales: x.best_sequences(2, **scales),
        lambda x, **scales: x.rescore_nbest(len, 2, **scales),
        lambda x, **scales: x.rescore(lm, max_arcs=3, quiet=True, **scales),
    ):
        result = method(lattice, **SCALES)
        assert (result.arcs, result.scales) == (method(scaled).arcs, lattice.scales)


def test_to_dot_escapes_labels():
    dot = Lattice.from_arcs([(0, 1, 'say"\\&', -1, -2)], times={0: 0, 1: 0.5}).to_dot()
    assert '0 -> 1 [label="say\\"\\\\&amp;\\na=-1.00 l=-2.00 p=1.00"' in dot
    assert '1 [label="0.5", shape=doublecircle]' in dot


def test_arcs_with_infinite_cost_have_zero_posterior():
    lattice = Lattice.from_arcs([(0, 1, "a", 0, -math.inf), (0, 1, "b", -5, 0)])
    assert [hypothesis.words for hypothesis in lattice.nbest(2)] == [["b"]]
    assert lattice.arc_posteriors().tolist() == [0, 1]
    assert lattice.best_words(lm_scale=0) == lattice.oracle("a").words == ["a"]


@pytest.mark.parametrize(
    ("arcs", "message"),
    [
        ([], "at least one arc"),
        ([(0, 1, "a", 0)], "each arc must be"),
        ([(0, 1, "a", math.nan, 0)], "NaN"),
        ([(0, 1, "a", 0, 0), (1, 2, "a", 0, 0), (2, 1, "a", 0, 0)], "cycle"),
        ([(0, 1, "a", 0, 0), (0, 2, "a", 0, 0)], "candidate end node"),
    ],
)
def test_from_arcs_rejects_invalid_arcs(arcs, message):
    with pytest.raises(ValueError, match=message):
        Lattice.from_arcs(arcs)


def test_lattice_is_immutable():
    lattice = build_confusion_network(2, 2, 1.0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        lattice.name = "other"
    lattice.arc_posteriors()[:] = 0
    lattice.arcs.clear()
    assert lattice.arc_posteriors().sum() == pytest.approx(2)
