"""Fuzz tests: a mutated fixture gives a valid result, or a `FormatError` that names the file.

For a long run, set `LFMMI_FUZZ_ROUNDS`, `NUMBA_BOUNDSCHECK=1` and an empty `NUMBA_CACHE_DIR`.
"""

import gzip
import io
import json
import math
import os
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from graph_cases import ACCEPTOR, TRANSDUCER, write_binary_fst
from language_cases import ARPA, LEXICON_FORMATS, train_sentencepiece
from lattice_cases import (
    COMPACT_ARCHIVE,
    FRAME_LEVEL_ARCHIVE,
    KALDI_LATTICE,
    SLF_WORDS_ON_LINKS,
    SLF_WORDS_ON_NODES,
)
from manifest_cases import CUTS, JSONL
from oracles import assert_nearly_equal, generate_random_arpa

from lfmmi_plugin import (
    Graph,
    GraphCompiler,
    Lattice,
    Lexicon,
    LFMMILoss,
    NgramLM,
    checkpoint,
    load_compiler,
    prefix_scores,
)
from lfmmi_plugin.files import FormatError
from lfmmi_plugin.graphs.arcs import Arcs
from lfmmi_plugin.language.units import load_unit_names
from lfmmi_plugin.recipes.manifests import read_utterances
from lfmmi_plugin.utils.validation import LFMMIError

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = int(os.environ.get("LFMMI_FUZZ_ROUNDS", 150))
FIELDS = [
    *b"0 1 2 3 -1 0.5 -0 nan inf -inf 1e308 -1e308 1e-320 2147483647 2147483648".split(),
    *b"# \\ ' \" = , [ a <s> </s> <unk> !NULL null true [] {}".split(),
    *b"\xff \x00 \xc2\xb2 \xc2\xa0 \xef\xbb\xbf \xff\xff\xff\x7f".split(),
    *(b"", b"\n", b"\r", b"9" * 30, b"9" * 5000),
]


def mutate_bytes(rng, content):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        pattern = rng.choice([rb"[^\n]*\n?", rb"[\w.-]+|.", rb"[\w.-]+|.", rb"."])
        parts = re.findall(pattern, content, re.DOTALL) or [b""]
        i, j = rng.randrange(len(parts)), rng.randrange(len(parts))
        match rng.randrange(7):
            case 0:
                del parts[i:]
            case 1:
                del parts[i]
            case 2:
                parts.insert(i, parts[j])
            case 3:
                parts[i], parts[j] = parts[j], parts[i]
            case 4:
                parts[i] = rng.randbytes(1)
            case _:
                parts[i] = rng.choice(FIELDS)
        content = b"".join(parts)
    return content


def fuzz_reader(path, samples, read_file, check_result, rounds=ROUNDS):
    rng, outcomes = random.Random(0), Counter()
    samples = [sample.encode() if isinstance(sample, str) else sample for sample in samples]
    for content in *samples, *(mutate_bytes(rng, rng.choice(samples)) for _ in range(rounds)):
        path.write_bytes(content)  # After a failure, the file holds the input that caused it.
        try:
            result = read_file(path)
        except FormatError as error:
            outcomes["refused" if str(error).startswith(str(path.parent)) else "nameless"] += 1
        else:
            outcomes["read"] += 1
            check_result(result)
    assert outcomes.keys() == {"read", "refused"}


def call_or_none(function, *arguments):
    """Call `function`, and return None on `LFMMIError`. Other errors, such as NumPy's, propagate.

    A well-formed file may still be unusable, but only `LFMMIError` may report that.
    """
    try:
        return function(*arguments)
    except LFMMIError:
        return None


def check_graph(graph):
    graph.validate()
    scores = torch.randn(2, 5, 4, requires_grad=True)
    for graphs in graph, [graph] * 2:
        if result := call_or_none(prefix_scores, scores, [5, 2], graphs):
            (gradient,) = torch.autograd.grad(result.total.sum() + result.ongoing.sum(), scores)
            assert not result.ended.isnan().any()
            assert gradient.isfinite().all()


def check_compiler(compiler):
    compiler.denominator.validate()
    scores, text = torch.randn(1, 9, compiler.num_outputs), next(iter(compiler.lexicon), "")
    if result := call_or_none(LFMMILoss(compiler), scores, [9], [text]):
        assert result.log_posterior.item() < 1e-3


def test_mutated_arpa_files(tmp_path):
    def check_result(lm):
        assert not math.isnan(lm.score(lm.words[::-1]))
        lm.to_arpa(tmp_path / "reloaded")
        reloaded = NgramLM.from_arpa(tmp_path / "reloaded")
        assert all(reloaded.index(word) == lm.index(word) for word in lm.words if word[0] != "<")
        assert np.isneginf(reloaded.score(lm.words[1:])) == np.isneginf(lm.score(lm.words[1:]))
        assert lm.prune(2).words == lm.words
        if compiler := call_or_none(GraphCompiler, Lexicon({"x": [["a"], ["a", "a"]]}), lm):
            check_compiler(compiler)

    samples = (
        ARPA,
        generate_random_arpa(random.Random(0), "ab", 3),
        gzip.compress(ARPA.encode(), mtime=0),
    )
    fuzz_reader(tmp_path / "file", samples, NgramLM.from_arpa, check_result, 2 * ROUNDS)


def test_mutated_lexicons(tmp_path):
    def check_result(lexicon):
        assert dict(Lexicon(**lexicon.settings())) == dict(lexicon)
        assert all(max(lexicon.probabilities(word)) == 1 for word in lexicon)

    samples = [text for text in LEXICON_FORMATS.values() if isinstance(text, str)]
    fuzz_reader(tmp_path / "file", samples, Lexicon.from_file, check_result, 4 * ROUNDS)


def test_mutated_unit_tables(tmp_path):
    def check_result(names):
        assert len(set(names)) == len(names)
        assert all(name.split() == [name] for name in names)

    fuzz_reader(
        tmp_path / "file",
        ["<blk> 0\nb 2\n  1\n#0 3\n", "<blk>\na\nb\n"],
        load_unit_names,
        check_result,
    )


def test_mutated_sentencepiece_models(tmp_path):
    def check_result(lexicon):
        assert {*lexicon["turn"][0], *lexicon["zoé"][0]} <= {*lexicon.units}

    train_sentencepiece(path := tmp_path / "file", normalization_rule_name="identity")
    fuzz_reader(path, [path.read_bytes()], Lexicon.from_sentencepiece, check_result)


def test_mutated_openfst_graphs(tmp_path):
    binary_samples = (
        write_binary_fst(tmp_path, x, x == "const").read_bytes() for x in ("vector", "const")
    )
    samples = TRANSDUCER, ACCEPTOR, *binary_samples
    fuzz_reader(tmp_path / "file", samples, Graph.from_openfst, check_graph, 2 * ROUNDS)


@pytest.mark.parametrize("kind", ["slf", "sphinx", "kaldi", "kaldi binary"])
def test_mutated_lattices(tmp_path, kind):
    lm = NgramLM.estimate([["a", "b"]], 3, vocabulary=["<unk>"])

    def read_file(path):
        if kind.startswith("kaldi"):
            return list(Lattice.read_kaldi(path))
        return [Lattice.read_slf(path, start_times=kind == "sphinx")]

    def check_result(lattices):
        for lattice in lattices:
            lattice.write_slf(tmp_path / "reloaded")
            assert Lattice.read_slf(tmp_path / "reloaded").arcs == lattice.arcs
            if call_or_none(lattice.best_path):
                assert lattice.nbest(3)
                assert lattice.oracle("a b").am_score < math.inf
                assert (lattice.arc_posteriors() <= 1).all()
                assert lattice.prune(0.3).rescore(lm).spelled().num_arcs

    (rewritten := tmp_path / "rewritten").write_text(SLF_WORDS_ON_LINKS)
    Lattice.read_slf(rewritten).write_slf(rewritten)
    binary = COMPACT_ARCHIVE, FRAME_LEVEL_ARCHIVE
    samples = {
        "kaldi": [2 * KALDI_LATTICE, "u\n0 1 5 2 1,2\n1\n"],
        "kaldi binary": [re.sub(rb"(?s)empty .*last", b"last", sample) for sample in binary],
    }.get(kind, [SLF_WORDS_ON_LINKS, SLF_WORDS_ON_NODES, rewritten.read_text()])
    fuzz_reader(tmp_path / "file", samples, read_file, check_result, 2 * ROUNDS)


def check_cuts(cuts):
    assert len({cut.id for cut in cuts}) == len(cuts) > 0
    assert all(cut.duration > 0 and isinstance(cut.supervisions[0].text, str) for cut in cuts)


def test_mutated_cut_manifests(tmp_path):
    samples = JSONL, json.dumps(CUTS, indent=1)
    fuzz_reader(tmp_path / "file", samples, read_utterances, check_cuts)


@pytest.mark.parametrize("name", ["segments", "text"])
def test_mutated_kaldi_directories(tmp_path, write, name):
    """`wav.scp` is not mutated, because a corrupt line could be run as a command."""
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 8000)
    files = {"segments": "u r 0 1.5\nv r 0.5 -1 0\n", "text": "u go\nv no on\n"}
    for file_name, content in {"wav.scp": f"r {tmp_path}/a.wav\n", **files}.items():
        write(content, file_name)
    fuzz_reader(
        tmp_path / name, [files[name]], lambda path: read_utterances(path.parent), check_cuts
    )


def test_mutated_checkpoint_files(tmp_path, compiler):
    torch.save(LFMMILoss(compiler).state_dict(), path := tmp_path / "file")
    fuzz_reader(path, [path.read_bytes()], load_compiler, check_compiler)


def corrupt_array(rng, array):
    """Return `array` with one element replaced, or with another shape or dtype."""
    if rng.random() < 0.3:
        return rng.choice([array[1:], array[None], array[::-1], array.astype(np.float32), None])
    array, values = array.copy(), [-1, 0, 1, 2, 3, 5, 8, 2**31 - 1]
    if array.dtype.kind == "f":
        values = [math.nan, math.inf, -math.inf, 1e308, -1e308, 700, -700, 0]
    array.flat[rng.randrange(array.size)] = rng.choice(values)
    return array


@pytest.mark.parametrize("level", ["token", "word"])
def test_corrupt_stored_compilers_with_a_valid_checksum(compiler, level):
    original = GraphCompiler.from_texts(
        ["go on", "no"], lexicon=compiler.lexicon, level=level, order=3
    )
    arrays = dict(np.load(io.BytesIO(checkpoint.pack_archive(original))))
    rng, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        name, archive = rng.choice([*arrays, *["header"] * 9]), io.BytesIO()
        if name == "header":
            corrupted = np.frombuffer(mutate_bytes(rng, arrays[name].tobytes()), np.uint8)
        else:
            corrupted = corrupt_array(rng, arrays[name])
        np.savez(archive, **arrays | {name: corrupted})
        state = {
            checkpoint.LEGACY_COMPILER_KEY: torch.tensor(
                list(archive.getvalue()), dtype=torch.uint8
            )
        }
        if loaded := call_or_none(load_compiler, state):
            check_compiler(loaded)
        outcomes.add(loaded is None)
    assert outcomes == {True, False}


def test_graphs_with_corrupt_fields():
    arcs = [(src, dst, unit, -0.5) for src in (0, 1) for dst in (0, 1) for unit in range(3)]
    original, rng, outcomes = Graph.from_arcs(arcs, {1: 0.0}), random.Random(0), set()
    for _ in range(2 * ROUNDS):
        name = rng.choice(["units", "finals", "completions", "num_junctions", *Arcs._fields])
        if name in Arcs._fields:
            change = {
                "arcs": original.arcs._replace(
                    **{name: corrupt_array(rng, getattr(original.arcs, name))}
                )
            }
        elif name == "num_junctions":
            change = {name: rng.choice([-1, 0, 1, 9, 2.0, 2**40, None])}
        else:
            change = {
                name: corrupt_array(rng, original.units if name == "units" else original.finals)
            }
        call_or_none(check_graph, graph := replace(original, **change))
        outcomes.add(call_or_none(lambda g: g.validate() or "valid", graph))
    assert outcomes == {"valid", None}


@pytest.mark.parametrize("seed", range(10))
def test_epsilon_states_preserve_scores(seed):
    rng, state_count, node_count = np.random.default_rng(seed), 6, 12
    src, dst = rng.integers(node_count, size=40), rng.integers(1, node_count, size=40)
    arcs = Arcs.from_parts((src, dst, rng.normal(size=40))).select_subset(
        (dst < state_count) | (src < dst)
    )
    units = rng.integers(4, size=state_count, dtype=np.int32)
    graph, scores = Graph(units, arcs, rng.normal(size=state_count), None, 6), torch.randn(1, 7, 4)
    expected = prefix_scores(scores.double(), [7], [graph.without_junctions()]).ended
    for equivalent in graph, graph.simplified(), graph.reachable_part():
        equivalent.validate()
        assert_nearly_equal(prefix_scores(scores.double(), [7], equivalent).ended, expected)


@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
@pytest.mark.parametrize("level", ["token", "word"])
def test_compiled_graphs_pass_validation(compiler, topology, level):
    options = {"topology": topology, "level": level, "silence": "S", "end_token": True}
    built = GraphCompiler.from_texts(["go on", "no"], lexicon=compiler.lexicon, **options)
    graphs = built.denominator, *map(built.numerator, ["", "on no"]), built.alignments("on")
    for graph in graphs:
        graph.validate()
