"""Tests of out-of-grammar speech and out-of-vocabulary words."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from oracles import compute_alignment_weights
from synthetic_scores import (
    TEXTS,
    build_letter_compiler,
    build_subword_compiler,
    create_spike_scores,
)
from toy_model import ToyModel, create_loader, create_trainer, create_utterance, load_events

from lfmmi_plugin import (
    Decoder,
    EarlyExitCallback,
    ExitDecoder,
    GraphCompiler,
    Lexicon,
    LFMMILoss,
    NgramLM,
    load_compiler,
)

COMMANDS = ["go home", "walk"]
BIGRAM = NgramLM.estimate(map(str.split, TEXTS), 2)


@pytest.mark.parametrize("end_token", [False, True])
@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
def test_garbage_mixture_equals_enumeration(topology, end_token):
    """With probability 0.2, a uniform loop over the tokens and the end replaces the grammar."""
    grammar, lexicon = {"a": 0.75, "ab": 0.25}, Lexicon({"a": [["a"]], "b": [["b"]]})
    compiler = GraphCompiler.from_grammar(
        {" ".join(text): p for text, p in grammar.items()},
        lexicon=lexicon,
        topology=topology,
        end_token=end_token,
        out_of_grammar=0.2,
    )
    scores = torch.randn(1, 4, compiler.num_outputs).double()
    unit_indices = {
        unit: compiler.outputs.index(unit) for unit in compiler.outputs if unit != "<blk>"
    }
    acoustic = compute_alignment_weights(scores[0].tolist(), topology, unit_indices)
    texts = ["".join(x) for n in range(5) for x in itertools.product("ab", repeat=n)]
    likelihoods = {text: acoustic.get((*text, *["<eou>"] * end_token), 0.0) for text in texts}
    grammar_weights = {text: 0.8 * grammar.get(text, 0) * likelihoods[text] for text in texts}
    garbage_weights = {text: 0.2 / 3 ** (len(text) + 1) * likelihoods[text] for text in texts}
    total = sum(grammar_weights.values()) + sum(garbage_weights.values())

    references = ["", "a", "ab", "ba"]
    result = LFMMILoss(compiler)(scores.expand(4, -1, -1), [4] * 4, list(map(" ".join, references)))
    expected = [(grammar_weights[text] + garbage_weights[text]) / total for text in references]
    assert result.log_posterior.exp().tolist() == pytest.approx(expected)
    (decision,) = ExitDecoder(compiler, None).decide(scores, [4])
    posteriors = {"": sum(garbage_weights.values()) / total} | {
        x: grammar_weights[x] / total for x in grammar
    }
    best = "" if posteriors[""] > 0.5 else max(grammar, key=posteriors.get)
    assert ("".join(decision.words), decision.confidence) == (best, pytest.approx(posteriors[best]))


def test_predictive_sums_to_one_and_starts_from_the_prior():
    lexicon = Lexicon({"a": [["a"]]})
    compiler = GraphCompiler.from_grammar(["a"], lexicon=lexicon, out_of_grammar=0.2)
    scores = torch.randn(1, 4, 2).expand(40, -1, -1).clone()
    scores[:, 0] = torch.tensor([0.0, -math.inf])
    with pytest.warns(UserWarning, match="Left out of the loss"):
        curves = LFMMILoss(compiler)(scores, [4] * 40, ["a " * n for n in range(40)]).curves
    assert curves.predictive.exp().sum(dim=0).tolist() == pytest.approx([1] * 4)
    assert curves.predictive[1, 0].exp().item() == pytest.approx(0.8 + 0.2 / 4)


def test_checkpoint_stores_out_of_grammar():
    compiler = GraphCompiler.from_grammar(COMMANDS, out_of_grammar=0.03)
    assert load_compiler(LFMMILoss(compiler, acoustic_scale=2).state_dict()).out_of_grammar == 0.03
    assert pickle.loads(pickle.dumps(compiler)).out_of_grammar == 0.03


@pytest.mark.parametrize("acoustic_text", ["eggs ", "____", "go ", "walk home ", "go home now "])
def test_out_of_grammar_speech_is_not_accepted_as_a_command(acoustic_text):
    lexicon = build_letter_compiler().lexicon
    scores = create_spike_scores(build_letter_compiler(), acoustic_text)
    closed, mixed = (
        GraphCompiler.from_grammar(COMMANDS, lexicon=lexicon, out_of_grammar=prior)
        for prior in (0, 0.01)
    )
    for decoder in (
        ExitDecoder(build_letter_compiler(), None, grammar=COMMANDS),
        ExitDecoder(mixed, None),
    ):
        assert decoder.decide(*scores)[0].words == []
        (command,) = decoder.decide(*create_spike_scores(build_letter_compiler(), "go home "))
        assert (command.text, command.confidence) == ("go home", pytest.approx(1))
    # This network may have been trained without the garbage model, which only lowers confidence.
    (decision,) = ExitDecoder(closed, None).decide(*scores)
    if acoustic_text == "____":
        assert decision.words == []
    else:
        assert decision.text in COMMANDS
        assert decision.confidence < 0.5


@pytest.mark.parametrize("acoustic_text", ["go eggs ", "go home now "])
def test_no_word_is_committed_if_search_can_reject(acoustic_text):
    """Otherwise the result would be the committed words, with the confidence of the rejection."""
    options = {"grammar": ["go", *COMMANDS], "commit": 0.9}
    (decision,) = ExitDecoder(build_letter_compiler(), None, **options).decide(
        *create_spike_scores(build_letter_compiler(), acoustic_text)
    )
    assert (decision.words, decision.committed) == ([], [])
    stream = ExitDecoder(build_letter_compiler(), None, **options, out_of_grammar=0).stream()
    assert (
        stream.feed(create_spike_scores(build_letter_compiler(), "go h")[0][0]).committed[0] == "go"
    )


def test_pruning_the_correct_word_lowers_confidence():
    compiler = build_letter_compiler(["abcde", "xbczy"])
    scores = torch.logaddexp(
        create_spike_scores(compiler, "xbcde ", 30)[0],
        create_spike_scores(compiler, "abcde ", 30)[0] - 18,
    )
    wide, narrow = (
        ExitDecoder(compiler, None, open_vocabulary=False, beam=beam).traces(scores, [15])[0]
        for beam in (100, 16)
    )
    assert (wide.ended.words[-1], wide.ended.confidence[-1]) == (("abcde",), pytest.approx(1, 1e-4))
    assert narrow.dropped[4] < 1e-6
    assert narrow.ended.words[-1] == ("xbczy",)
    assert narrow.ended.confidence[-1] < 0.01


@pytest.mark.parametrize("text", ["the zebra sat", "quiz", "we walke home", "go homes again"])
def test_unknown_words_are_spelled(text):
    decoder = ExitDecoder(build_letter_compiler(), None, lm=BIGRAM, commit=0.99)
    scores = create_spike_scores(build_letter_compiler(), text, 40)
    (decision,) = decoder.decide(*scores)
    assert (decision.text, decision.confidence) == (text, pytest.approx(1, abs=0.01))
    (closed,) = ExitDecoder(build_letter_compiler(), None, lm=BIGRAM, open_vocabulary=False).decide(
        *scores
    )
    assert set(closed.words) <= set(BIGRAM.words)


def test_unknown_word_score_matches_decoder():
    compiler = build_letter_compiler()
    scores = torch.logaddexp(
        *(create_spike_scores(compiler, x, 60)[0] for x in ("the cab ", "the cam "))
    )
    (trace,) = ExitDecoder(compiler, lm=BIGRAM).traces(scores, [scores.shape[1]])
    first, second = Decoder(compiler, BIGRAM).lattices(scores, [scores.shape[1]])[0].nbest(2)
    odds = trace.ended.confidence[-1] / trace.ended.runner_up[-1]
    assert list(trace.ended.words[-1]) == first.words
    assert math.log(odds) == pytest.approx(first.lm_score - second.lm_score, abs=1e-4)


def test_unknown_words_are_spelled_in_word_pieces():
    compiler = build_subword_compiler([*"▁thecas", "▁the", "▁c", "▁s", "at"], ["the cat sat"])
    scores = create_spike_scores(compiler, ["▁the", "▁s", "c", "at", "s", "▁", "at", "▁s", "at"])
    assert ExitDecoder(compiler, None).decide(*scores)[0].text == "the scats at sat"


@pytest.mark.parametrize("text", ["猫", "猫坐世界", "世界猫坐"])
def test_unknown_words_in_a_script_without_spaces(text):
    compiler = GraphCompiler.from_texts(["你好世界", "猫坐"])
    decoder = ExitDecoder(compiler, None, lm=NgramLM.estimate([list("你好世界")], 2))
    assert decoder.decide(*create_spike_scores(compiler, text, 30))[0].words == list(text)


def test_callback_logs_false_accepts_and_misses(compiler, tmp_path):
    utterances = [
        create_utterance("command", "go"),
        create_utterance("missed", "no", acoustic_text="on on"),
        create_utterance("rejected", "on"),
        create_utterance("silent", ""),
        create_utterance("accepted", "on on", acoustic_text="no"),
    ]
    callback = EarlyExitCallback(grammar=["go", "no"], look_ahead=0.0)
    (logged,) = create_trainer(tmp_path, callback).validate(
        ToyModel(compiler, initial_logit=30.0), create_loader(utterances)
    )
    metrics = [logged[f"val_exit/{name}"] for name in ("false_accepts", "misses", "accuracy")]
    np.testing.assert_allclose(metrics, [1 / 3, 1 / 2, 3 / 5], atol=1e-6)
    assert "val_exit/rejection" in load_events(tmp_path / "events").Tags()["images"]
