"""The limits of docs/limits.md. Tests lower the limits that are slow to reach."""

import gzip
import itertools
import struct

import numpy as np
import pytest
from graph_cases import write_binary_fst
from language_cases import ARPA
from lattice_cases import SLF_WORDS_ON_LINKS

from lfmmi_plugin import Graph, GraphCompiler, Lattice, Lexicon, NgramLM, files


def read_units(path):
    return Lexicon({"a": [["a"]]}, units=path)


IN_MEMORY_READERS = Lexicon.from_file, Lexicon.from_sentencepiece, read_units, Graph.from_openfst
IN_MEMORY_READERS += (Lattice.read_slf,)


def build_sausage_lattice(length, words="ab"):
    return Lattice.from_arcs([(i, i + 1, w, -1.0, 0.0) for i in range(length) for w in words])


@pytest.mark.parametrize(
    "read", [*IN_MEMORY_READERS, NgramLM.from_arpa, lambda x: list(Lattice.read_kaldi(x))]
)
def test_line_length_limit(write, read):
    with pytest.raises(ValueError, match=r"file\.txt:3: the line is longer than 16 MiB"):
        read(write(b"\n\n" + b"a" * (files.MAX_LINE_BYTES + 1)))


def test_a_line_of_maximum_length_is_not_truncated(write):
    path = write(b"a\n" + b"b" * (files.MAX_LINE_BYTES - 1) + b"\nc")
    assert [len(text) for _, text in files.read_lines(path)] == [1, files.MAX_LINE_BYTES - 1, 1]


@pytest.mark.parametrize("read", IN_MEMORY_READERS)
def test_file_size_limit_applies_after_decompression(write, monkeypatch, read):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match=r"file\.txt: the content exceeds 1 MiB"):
        read(write(gzip.compress(b"a b\n" * 300_000)))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("ngram 2=1999999990", "declares 1999999990 2-grams but 1"),
        ("ngram 2=2000000000", ":3: .*2,000,000,000 n-grams"),
        ("\n".join(f"ngram {n}=1" for n in range(2, 258)), ":258: .*256 orders"),
    ],
    ids=["false", "many", "orders"],
)
def test_arpa_header_limits(write, header, message):
    with pytest.raises(ValueError, match=message):
        NgramLM.from_arpa(write(ARPA.replace("ngram 2=1", header)))


def test_slf_and_fst_header_counts_are_not_preallocated(write, tmp_path):
    with pytest.raises(ValueError, match="declares 1000000000000 nodes"):
        Lattice.read_slf(write(SLF_WORDS_ON_LINKS.replace("N=3", f"N={10**12}")))
    for fst_type in "vector", "const":
        content = write_binary_fst(tmp_path, fst_type).read_bytes()
        inflated = content.replace(struct.pack("<qq", 2, 3), struct.pack("<qq", 2, 2**62), 1)
        with pytest.raises(ValueError, match="corrupt"):
            Graph.from_openfst(write(inflated))


def test_state_id_limit(write):
    assert Graph.from_openfst(write("0 2147483647 1\n2147483647\n")).num_states == 2
    with pytest.raises(ValueError, match=r":1: states and labels must be below 2\*\*31"):
        Graph.from_openfst(write("0 2147483648 1\n2147483648\n"))


def test_ngram_order_limit():
    assert NgramLM.estimate([["a"] * 40], 32).order == 32
    with pytest.raises(ValueError, match="order must be at most 32"):
        NgramLM.estimate([["a"]], 33)


def test_a_grammar_with_the_longest_sentence_round_trips_through_arpa(tmp_path):
    GraphCompiler.from_grammar(["a " * 200]).word_lm.to_arpa(tmp_path / "lm")
    assert NgramLM.from_arpa(tmp_path / "lm").score(["a"] * 200) == 0


@pytest.mark.parametrize(
    ("limit", "build", "message"),
    [
        ("graphs.denominator.MAX_NGRAMS", GraphCompiler.from_texts, "n-grams, but the limit is 3"),
        ("graphs.denominator.MAX_NGRAMS", GraphCompiler.from_grammar, "n-grams, but the limit"),
        ("graphs.arcs.MAX_ARCS", GraphCompiler.from_texts, "arcs, but the limit is 3"),
        ("graphs.word_model.MAX_STATES", GraphCompiler.from_grammar, "states, but the limit is 3"),
        ("graphs.repeats.MAX_ARCS", GraphCompiler.from_grammar, "arcs, but the limit is 3"),
        ("language.grammar.MAX_TOTAL_WORDS", GraphCompiler.from_grammar, "3 words in total, not 8"),
    ],
)
def test_denominator_size_limits(compiler, monkeypatch, limit, build, message):
    monkeypatch.setattr(f"lfmmi_plugin.{limit}", 3)
    with pytest.raises(ValueError, match=message):
        build(["go on", "go no", "on on", "on no"], lexicon=compiler.lexicon).denominator.validate()


def test_pronunciations_per_word_limit():
    with pytest.raises(ValueError, match=r"pronunciations\['a'\] has 16,384 entries"):
        Lexicon({"a": list(itertools.product("AB", repeat=14))})


def test_numerator_size_limit(compiler, monkeypatch):
    assert compiler.numerator("on " * 1000).num_states < 10_000  # for 2**1000 token sequences
    monkeypatch.setattr("lfmmi_plugin.graphs.numerator.MAX_SIZE", 1000)
    with pytest.raises(ValueError, match="Split the utterance"):
        compiler.numerator("on " * 1000)


def test_exponentially_ambiguous_spellings_are_rejected():
    units = [f"u{i}" for i in range(20)]
    lexicon = Lexicon({"a": [*zip(units), *itertools.product(units, repeat=2)]})
    with pytest.raises(ValueError, match="too many pronunciation combinations"):
        GraphCompiler.from_texts(["a"], lexicon=lexicon).numerator("a " * 300)


def test_lattice_operation_limits(monkeypatch):
    with pytest.raises(ValueError, match="at most 100,000,000"):
        build_sausage_lattice(2).rescore(NgramLM.estimate([["a", "b"]], 2), max_arcs=10**9)
    with pytest.raises(ValueError, match="at most 100,000"):
        build_sausage_lattice(2).nbest(100_001)
    with pytest.raises(ValueError, match=r"Call prune\(\) first"):
        build_sausage_lattice(20_000).oracle("a " * 20_000)
    monkeypatch.setattr("lfmmi_plugin.decoding.lattice.paths.MAX_NBEST_STEPS", 1000)
    monkeypatch.setattr("lfmmi_plugin.decoding.lattice.lattice.MAX_CONFIDENCE_CELLS", 500)
    assert len(build_sausage_lattice(50).nbest(5)) == 5
    with pytest.raises(ValueError, match="too large for 6 hypotheses"):
        build_sausage_lattice(50).nbest(6)
    with pytest.raises(ValueError, match="more than 1,000 steps"):
        build_sausage_lattice(50).nbest(100)


def test_overflowing_lattice_scores_are_rejected():
    with pytest.raises(ValueError, match="Check its scales"):
        Lattice.from_arcs([(0, 1, "a", 1e300, 0.0)]).best_path(acoustic_scale=1e10)


@pytest.mark.parametrize(
    "change", [{"src": [1, 0]}, {"dst": [1, 9]}, {"dst": [2, 2]}, {"label": [0, 1]}, {"am": [0.0]}]
)
def test_malformed_arc_tables_are_rejected(change):
    table = build_sausage_lattice(2, "a").table._replace(
        **{k: np.array(v) for k, v in change.items()}
    )
    with pytest.raises(ValueError, match=r"Use Lattice\.from_arcs"):
        Lattice(table)


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([], "from 1 to 256 orders"),
        ([([[0]], [0], [0])], "each of the 2 words"),
        ([([[0], [2]], [0, 0], [0, 0])], "word ids from 0 to 1"),
        ([([[0], [0]], [0, 0], [0, 0])], "exactly one 1-gram"),
        ([([[0], [1]], [0, 0], [0])], "back-off weights of shape"),
        ([([[0], [1]], [0, np.nan], [0, 0])], "NaN"),
        ([([[0], [1]], [0, 0], [0, 0]), ([[0, -1]], [0], [0])], "2-grams must have word ids"),
    ],
)
def test_malformed_ngram_arrays_are_rejected(orders, message):
    with pytest.raises(ValueError, match=message):
        NgramLM(["a", "</s>"], orders)
