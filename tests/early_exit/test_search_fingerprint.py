"""Tests that a fingerprint identifies the effective search."""

import math

import pytest
from synthetic_scores import TEXTS, build_letter_compiler

from lfmmi_plugin import ExitDecoder, GraphCompiler, Lexicon, NgramLM
from lfmmi_plugin.early_exit.fingerprint import FingerprintMatch

COMPILER = build_letter_compiler()
SENTENCES = [text.split() for text in TEXTS]
BIGRAM = NgramLM.estimate(SENTENCES, 2)


def compute_fingerprint(compiler=COMPILER, **options):
    return ExitDecoder(compiler, **options).search_factory.fingerprint


def build_grammar_compiler(**options):
    return GraphCompiler.from_grammar(["go", "no"], lexicon=COMPILER.lexicon, **options)


def build_phone_compiler(spellings):
    return GraphCompiler.from_grammar(["go", "no"], lexicon=Lexicon(spellings))


def test_fingerprints_are_equal_exactly_for_equal_searches(tmp_path):
    commands = {"grammar": ["go", "no"]}
    BIGRAM.to_arpa(tmp_path / "lm.arpa")
    build_grammar_compiler().word_lm.to_arpa(tmp_path / "grammar.arpa")
    groups = [
        [{}, {"beam": 16, "max_active": 200, "open_vocabulary": True, "out_of_grammar": 0}],
        [{"beam": 20, "max_active": 1000}, {"beam": 20.0, "max_active": 1000}],
        [{"max_active": 1000}],
        [{"commit": 0.9}],
        [{"compiler": COMPILER.scaled(0.5)}],
        [{"compiler": build_letter_compiler(topology="hmm")}],
        [{"compiler": build_letter_compiler(end_token=True)}],
        [
            {"lm": BIGRAM},
            {"lm": NgramLM.estimate(SENTENCES[::-1], 2)},
            {"lm": tmp_path / "lm.arpa"},
        ],
        [{"lm": BIGRAM, "open_vocabulary": False}],
        [{"lm": NgramLM.estimate(SENTENCES + SENTENCES[:1], 2)}],  # other scores, the same n-grams
        [
            commands,
            {"grammar": ["no", "go", "no"]},
            {"grammar": {"go": 7, "no": 7}, "beam": math.inf, "out_of_grammar": 1 / 3},
            commands | {"commit": 0.9},  # It has no effect if the search can reject.
            {"lm": tmp_path / "grammar.arpa"},
        ],
        [{"grammar": {"go": 1000, "no": 1}}],
        [{"grammar": {"go": 1, "no": 3}}, {"grammar": {"no": 0.3, "go": 0.1}}],
        [{"grammar": {"go": 3, "no": 1}}],
        [commands | {"out_of_grammar": 0.01}],
        [commands | {"out_of_grammar": 0}],
        [
            {"compiler": build_grammar_compiler()},
            {"compiler": build_grammar_compiler(), **commands},
        ],
        [
            {"compiler": build_grammar_compiler(out_of_grammar=0.01)},
            {"compiler": build_grammar_compiler(out_of_grammar=0.2), "out_of_grammar": 0.01},
        ],
        [{"compiler": build_phone_compiler({"go": [["G", "OW"]], "no": [["N", "OW"]]})}],
        [{"compiler": build_phone_compiler({"go": [["N", "OW"]], "no": [["G", "OW"]]})}],
    ]
    fingerprints = [{compute_fingerprint(**options) for options in group} for group in groups]
    assert list(map(len, fingerprints)) == [1] * len(groups)
    assert len(set.union(*fingerprints)) == len(groups)


def test_fingerprint_is_stable():
    """Callback states of format 3 store this value. Changing it discards users' thresholds."""
    assert compute_fingerprint(grammar={"go": 3, "no": 1}) == "dcf4f8ecf0f5276c32254441d2a081af"


@pytest.mark.parametrize(
    ("options", "checksum"),
    [
        ({}, 2520293552),
        ({"grammar": ["go", "no"]}, 3195583911),
        ({"beam": 9, "commit": 0.9}, 2582185846),
        ({"max_active": 50}, 2349941680),
    ],
)
def test_checksums_of_formats_1_and_2_are_never_trusted(options, checksum):
    factory = ExitDecoder(GraphCompiler.from_texts(["go on", "no"]), **options).search_factory
    assert [factory.check_fingerprint(x) for x in (checksum, None, checksum + 1)] == [
        FingerprintMatch.UNVERIFIED,
        FingerprintMatch.UNVERIFIED,
        FingerprintMatch.DIFFERENT,
    ]
