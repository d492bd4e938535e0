"""Tests that an exit needs evidence from the audio, and of the competing garbage model."""

import itertools
import math

import pytest
import torch
from oracles import compute_alignment_weights
from synthetic_scores import (
    build_letter_compiler,
    build_subword_compiler,
    create_frame_scores,
    create_spike_scores,
)

from lfmmi_plugin import (
    EndOfUtterance,
    ExitDecoder,
    ExitRule,
    GraphCompiler,
    KaldiEndpoint,
    Lexicon,
    Margin,
    Patience,
    PosteriorThreshold,
    TrailingBlanks,
)
from lfmmi_plugin.early_exit.search.garbage_weights import LETTER_COST, TOKEN_COST
from lfmmi_plugin.language.grammar import compute_min_sentence_probability

COMPILER = build_letter_compiler()
WAKE_PHRASE = "hey computer"


class AlwaysExit(ExitRule):
    def decide(self, trace, frame_shift):
        return trace.heard >= 0


def count_letters(tokens):
    return sum(token in ("a", "b") for token in tokens)


def compute_loop_weight(tokens, topology):
    """Return the weight of `tokens` in the competing model's loop."""
    if topology == "hmm" and any(a == b for a, b in itertools.pairwise(tokens)):
        return 0.0
    letter_count = count_letters(tokens)
    return math.exp(-LETTER_COST - TOKEN_COST * (letter_count - 1)) if letter_count else 1.0


@pytest.mark.parametrize("max_active", [None, 10**6])  # `max_active` disables the static graph.
@pytest.mark.parametrize("end_token", [False, True])
@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
def test_competing_garbage_model_equals_enumeration(topology, end_token, max_active):
    grammar, lexicon = {"a": 0.75, "ba": 0.25}, Lexicon({"a": [["a"]], "ba": [["b", "a"]]})
    compiler = GraphCompiler.from_texts(
        ["a"], lexicon=lexicon, topology=topology, silence="SIL", end_token=end_token
    )
    decoder = ExitDecoder(compiler, grammar=grammar, max_active=max_active)
    unit_indices = {x: compiler.outputs.index(x) for x in compiler.outputs if x != "<blk>"}
    end, prior = ("<eou>",) * end_token, 0.25 / 1.25  # as likely as the rarest sentence
    # Each sentence has four equally likely spellings, with and without silence on either side.
    spellings = {
        (*left, *word, *right, *end): (word, (1 - prior) * probability / 4)
        for word, probability in grammar.items()
        for left, right in itertools.product([(), ("SIL",)], repeat=2)
    }
    scores = 2 * torch.randn(3, 4, compiler.num_outputs, dtype=torch.float64)
    for frames, trace in zip(scores.tolist(), decoder.traces(scores, [4] * 3), strict=True):
        predictive, ended = (dict.fromkeys(["", *grammar], 0.0) for _ in range(2))
        acoustic = compute_alignment_weights(frames, topology, unit_indices)
        for tokens, likelihood in acoustic.items():
            has_ended = end_token and tokens[-1:] == end
            if "<eou>" not in (speech := tokens[: len(tokens) - has_ended]):
                loop_weight = prior * likelihood * compute_loop_weight(speech, topology)
                predictive[""] += loop_weight
                ended[""] += loop_weight * (has_ended == end_token)
            overlap_weight = math.exp(-LETTER_COST * count_letters(tokens)) * (not has_ended)
            for spelling, (word, weight) in spellings.items():
                prefix_weight = weight * likelihood * (spelling[: len(tokens)] == tokens)
                predictive[word] += prefix_weight
                predictive[""] += prefix_weight * overlap_weight
                ended[word] += weight * likelihood * (spelling == tokens)
        assert trace.outside[-1] == pytest.approx(predictive[""] / sum(predictive.values()))
        for hypothesis, weights in (trace.predictive, predictive), (trace.ended, ended):
            total = sum(weights.values())
            best = "" if weights[""] > total / 2 else max(grammar, key=weights.get)
            assert "".join(hypothesis.words[-1]) == best
            assert hypothesis.confidence[-1] == pytest.approx(weights[best] / total)


RULES = [
    PosteriorThreshold(0.1),
    PosteriorThreshold(0.1, curve="ended"),
    Margin(0),
    Patience(1),
    Patience(1, curve="ended"),
    EndOfUtterance(0.01),
    TrailingBlanks(0.02),
    AlwaysExit(),
]


@pytest.mark.parametrize("out_of_grammar", [None, 0, 0.01])
@pytest.mark.parametrize("grammar", [[WAKE_PHRASE], {"go": 1000, "no": 1}])
def test_no_rule_fires_on_silence(grammar, out_of_grammar):
    options = {"grammar": grammar, "out_of_grammar": out_of_grammar, "frame_shift": 0.02}
    for rule in RULES:
        decoder = ExitDecoder(COMPILER, rule, propose=rule, **options)
        (decision,) = decoder.decide(*create_frame_scores(COMPILER, "__  " + "_" * 30))
        assert (decision.exited, decision.events) == (False, [])
        assert not decision.words or out_of_grammar == 0


@pytest.mark.parametrize("topology", ["hmm", "chain"])
def test_silence_token_is_no_speech(topology):
    compiler = build_letter_compiler(topology=topology, silence="SIL")
    scores = torch.zeros(1, 30, compiler.num_outputs)
    first_index = compiler.outputs.index("SIL")
    scores[0, 0, first_index] = scores[0, 1:, first_index + (topology == "chain")] = 20
    (decision,) = ExitDecoder(compiler, AlwaysExit(), grammar=["go"]).decide(scores, [30])
    assert (decision.words, decision.exited) == ([], False)


def test_timeout_fires_on_silence_without_words():
    decoder = ExitDecoder(COMPILER, AlwaysExit() | KaldiEndpoint(), grammar=["go"], frame_shift=0.5)
    (decision,) = decoder.decide(*create_frame_scores(COMPILER, "_" * 30))
    assert (decision.words, decision.exited, decision.time) == ([], True, 5.0)


def test_only_sentence_does_not_exit_by_its_prior():
    decoder = ExitDecoder(COMPILER, grammar=[WAKE_PHRASE], out_of_grammar=0)
    assert not decoder.decide(*create_spike_scores(COMPILER, "hello there"))[0].exited


@pytest.mark.parametrize(
    ("acoustic_text", "is_accepted", "exits"),
    [
        ("hey computer", True, True),
        ("hay computer", True, True),  # An early error is no early rejection.
        ("they compute", True, True),
        ("he came home", False, False),
        ("hey come here", False, False),
        ("h", False, False),
    ],
)
def test_wake_phrase_against_similar_speech(acoustic_text, is_accepted, exits):
    decoder = ExitDecoder(COMPILER, grammar=[WAKE_PHRASE])
    (decision,) = decoder.decide(*create_spike_scores(COMPILER, acoustic_text, 12))
    assert (decision.text, decision.exited) == (WAKE_PHRASE * is_accepted, exits)


def test_diffuse_noise_gets_no_command():
    """Over many frames, the summed alignments of a short command outweigh the all-blank path."""
    scores, lengths = create_frame_scores(COMPILER, "_" * 150, peak_logit=5.0)
    (decision,) = ExitDecoder(COMPILER, grammar=[WAKE_PHRASE, "stop"]).decide(scores, lengths)
    assert decision.words == []


def test_short_command_wins_in_a_large_grammar():
    commands = ["a", *map("".join, itertools.product("bcdefgh", repeat=3))]
    (decision,) = ExitDecoder(COMPILER, grammar=commands).decide(
        *create_spike_scores(COMPILER, "a")
    )
    assert decision.text == "a"


def test_confidence_grows_with_the_letters_heard():
    """The overlap dominates the loop, so the log odds grow by `LETTER_COST` per letter."""
    phrase = "turn on the light"
    (trace,) = ExitDecoder(COMPILER, grammar=[phrase]).traces(
        *create_spike_scores(COMPILER, phrase, 40)
    )
    letter_counts = [len(phrase[: i + 1].replace(" ", "")) for i in range(5, len(phrase))]
    odds = (1 / trace.outside - 1)[10 : 2 * len(phrase) : 2]
    assert odds == pytest.approx([math.exp(LETTER_COST * n) for n in letter_counts], rel=1e-3)


def test_word_pieces_give_evidence_by_their_letters():
    pieces = ["▁hey", "▁compu", "ter", "▁there", *"▁heycomputr"]
    compiler = build_subword_compiler(pieces, [WAKE_PHRASE])
    decoder = ExitDecoder(compiler, grammar=[WAKE_PHRASE])
    (spoken,), (other,) = (
        decoder.decide(*create_spike_scores(compiler, units))
        for units in (pieces[:3], ["▁hey", "▁there"])
    )
    assert (spoken.text, spoken.frames, other.text) == (WAKE_PHRASE, 5, "")


def decide_text(decoder, text):
    (answer,) = decoder.decide(*create_spike_scores(decoder.compiler, text))
    return answer.text


def test_a_rare_short_command_of_a_weighted_grammar_is_accepted():
    grammar = {"turn on the lights": 100, "go": 1, "no": 1}
    decoder = ExitDecoder(build_letter_compiler(), grammar=grammar)
    assert compute_min_sentence_probability(decoder.search_factory.lm) == pytest.approx(1 / 102)
    assert [decide_text(decoder, text) for text in ("go", "up there")] == ["go", ""]


def test_a_low_prior_of_other_speech_does_not_exit_on_two_letters():
    decoder = ExitDecoder(build_letter_compiler(), grammar=["stop", "go on"], out_of_grammar=0.01)
    assert [decide_text(decoder, text) for text in ("standard", "stop")] == ["", "stop"]


def test_an_incomplete_command_is_not_rejected_under_ended():
    rule = PosteriorThreshold(curve="ended")
    decoder = ExitDecoder(build_letter_compiler(), rule, grammar=["turn on the lights"])
    assert decide_text(decoder, "turn on the lights") == "turn on the lights"
