import gzip
import math
import random
import struct

import kaldifst
import pytest
import torch
from graph_cases import ACCEPTOR, TRANSDUCER, generate_random_graph, write_binary_fst
from oracles import assert_nearly_equal, assert_values_close, compute_forward_scores

from lfmmi_plugin import Graph, prefix_scores

ARCS = [(2, 0, 0, -0.5), (2, 2, 1, 0.0), (0, 1, 2, -1.25), (1, 0, 0, 2.0), (1, 1, 1, 0.0)]
FINALS = {1: -0.75, 0: 0.0}


def assert_matches_example_graph(graph):
    scores = torch.randn(1, 6, 3)
    expected = compute_forward_scores(scores[0], ARCS, [FINALS], start=2)
    assert_nearly_equal(prefix_scores(scores, [6], graph).ended, expected)


@pytest.mark.parametrize(
    "content",
    [
        TRANSDUCER,
        ACCEPTOR,
        "\ufeff" + ACCEPTOR.replace(" ", "\t").replace("\n", "\r\n\r\n"),
        TRANSDUCER + "2 Infinity\n0 0 1 1 Infinity\n",
        gzip.compress(TRANSDUCER.encode()),
    ],
)
def test_from_openfst_reads_text_variants(write, content):
    assert_matches_example_graph(Graph.from_openfst(write(content)))


@pytest.mark.parametrize("fst_type", ["vector", "const"])
@pytest.mark.parametrize("with_symbols", [False, True])
def test_from_openfst_reads_binary_files(tmp_path, fst_type, with_symbols):
    assert_matches_example_graph(
        Graph.from_openfst(write_binary_fst(tmp_path, fst_type, with_symbols))
    )


def test_every_truncation_of_a_binary_file_is_rejected(tmp_path, write):
    content = write_binary_fst(tmp_path).read_bytes()
    for byte_count in range(4, len(content)):
        with pytest.raises(ValueError, match="truncated"):
            Graph.from_openfst(write(content[:byte_count]))


def test_corrupt_binary_files_are_rejected(tmp_path, write):
    content = write_binary_fst(tmp_path, "const").read_bytes()
    for corrupt_content, message in [
        (content + content, "trailing data"),
        (content.replace(struct.pack("<f", 1.25), struct.pack("<f", math.nan)), "a cost is NaN"),
        (content.replace(struct.pack("<fI", 0.75, 1), struct.pack("<fI", 0.75, 0)), "corrupt"),
    ]:
        with pytest.raises(ValueError, match=f"file.txt: .*{message}"):
            Graph.from_openfst(write(corrupt_content))


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_round_trip_through_openfst_formats(tmp_path, write, seed):
    arcs, finals, start = generate_random_graph(random.Random(seed))
    finals[start] = 0.5
    text = "".join(f"{src} {dst} {unit + 1} 0 {-score}\n" for src, dst, unit, score in arcs)
    text += "".join(f"{state} {-score}\n" for state, score in finals.items())
    kaldifst.compile(text).write(str(tmp_path / "graph.fst"))
    scores = torch.randn(1, 6, 4)
    expected = compute_forward_scores(scores[0], arcs, [finals], start)
    for path in write(text), tmp_path / "graph.fst":
        assert_values_close(prefix_scores(scores, [6], Graph.from_openfst(path)).ended, expected)


@pytest.mark.parametrize(("acceptor", "total"), [(True, -3.0), (False, 0.0)])
def test_four_integer_arcs_require_the_acceptor_argument(write, acceptor, total):
    path = write("0 1 1 3\n1\n")
    with pytest.raises(ValueError, match=r":1: .*acceptor=True"):
        Graph.from_openfst(path)
    graph = Graph.from_openfst(path, acceptor=acceptor)
    assert prefix_scores(torch.zeros(1, 1, 1), [1], graph).total.item() == pytest.approx(total)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no arcs"),
        ("0 1 1 1\n1 2 0 0\n2\n", ":2: .*epsilon"),
        ("0 1 a a 0.5\n1\n", ":1: .*symbol tables"),
        ("0 1 1 1 nan\n1\n", ":1: expected an arc"),
        ("0 1 1 1 0.5\n0 1 2\n1\n", ":2: expected an arc"),
        ("0 1 1 1 0.5\n", ":1: no state is final"),
    ],
)
def test_malformed_text_files_are_rejected(write, content, message):
    with pytest.raises(ValueError, match=f"file.txt.*{message}"):
        Graph.from_openfst(write(content))


def test_from_arcs_accepts_sparse_state_ids():
    arcs = [(src * 10**8, dst * 10**8, unit, score) for src, dst, unit, score in ARCS]
    finals = {state * 10**8: score for state, score in FINALS.items()}
    assert_matches_example_graph(Graph.from_arcs(arcs, finals, start=2 * 10**8))


def test_a_graph_without_arcs_accepts_only_zero_frames():
    total = prefix_scores(torch.zeros(2, 2, 1), [0, 2], Graph.from_arcs([], {0: -1.0})).total
    assert total.tolist() == [-1.0, -math.inf]


def test_a_unit_loop_has_a_linear_arc_count():
    graph = Graph.from_arcs([(0, 0, unit, 0.0) for unit in range(5000)], {0: 0.0})
    scores = torch.randn(1, 3, 5000).double()
    assert len(graph.arcs.src) == 10_001
    assert_nearly_equal(prefix_scores(scores, [3], graph).total, scores.logsumexp(dim=2).sum(dim=1))


@pytest.mark.parametrize(
    ("arcs", "finals"),
    [
        ([(0, 1, 0)], {1: 0.0}),
        ([(0, 1, -1, 0.0)], {1: 0.0}),
        ([(0, 1.5, 0, 0.0)], {1: 0.0}),
        ([(0, 1, 0, math.nan)], {1: 0.0}),
        ([(0, 1, 0, 0.0)], {1: math.inf}),
        ([(0, 1, 0, 0.0)], [1]),
    ],
)
def test_from_arcs_rejects_invalid_arcs_and_finals(arcs, finals):
    with pytest.raises(ValueError, match=r"arcs|finals"):
        Graph.from_arcs(arcs, finals)
