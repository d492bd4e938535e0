"""Numerators built in one batched call, compared with numerators built individually."""

import numpy as np
import pytest
import torch

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss
from lfmmi_plugin.graphs.batch import pack_graphs


def assert_same_graphs(graphs, expected_graphs):
    for graph, expected in zip(graphs, expected_graphs, strict=True):
        for name in "units", "arcs", "finals", "completions":
            np.testing.assert_array_equal(getattr(graph, name), getattr(expected, name))


@pytest.mark.parametrize(
    "options", [{}, {"topology": "chain"}, {"silence": "S", "end_token": True}]
)
def test_batched_numerators_equal_individual_numerators(options):
    """With a 5-gram LM, "a" has enough states to force a resize of the batch's arrays."""
    lexicon = Lexicon({"a": [["A"], ["B"], ["C"]], "b": [["B", "C"]]})
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["a", "b"], 30)) for _ in range(50)]
    compiler = GraphCompiler.from_texts(texts, lexicon=lexicon, order=5, **options)
    builder, batch = compiler.token_numerators, ["b", "", "a " * 40, "b a b", "a " * 90, "b"]
    graphs = builder.build_frame_graphs(list(map(builder.encode_text, batch)))
    assert_same_graphs(graphs.unpack_graphs(), map(compiler.numerator, batch))


def test_a_repeated_graph_is_packed_once(compiler):
    first, second = compiler.numerator("go"), compiler.numerator("no on")
    graphs = pack_graphs([second, first, second])
    assert len(graphs.units) == first.num_states + second.num_states
    assert_same_graphs(graphs.unpack_graphs(), [second, first, second])


def test_the_size_limit_error_names_the_utterance(compiler, monkeypatch):
    monkeypatch.setattr("lfmmi_plugin.graphs.numerator.MAX_SIZE", 1000)
    with pytest.raises(ValueError, match=r"utterance 'long': .*pronunciation combinations"):
        LFMMILoss(compiler)(torch.zeros(2, 3, 5), [3, 3], ["go", "on " * 1000], ids=["a", "long"])
