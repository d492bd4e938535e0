"""Rescoring n-best lists with a neural LM and with KenLM."""

import math
import random
import shutil
import subprocess

import pytest
import torch
from synthetic_scores import TEXTS, build_letter_compiler, create_spike_scores

from lfmmi_plugin import Decoder, NeuralLM, NgramLM, TwoPassDecoder


def create_ambiguous_scores(compiler, *texts):
    """Return scores and lengths under which all `texts`, of equal length, are equally probable."""
    spike_scores = [create_spike_scores(compiler, text, 12)[0] for text in texts]
    scores = torch.stack(spike_scores).logsumexp(dim=0)
    return scores, [scores.shape[1]]


def test_nbest_list_is_scored_in_one_call_and_interpolated():
    class CountingScorer:
        calls = 0

        def score_sentences(self, sentences):
            self.calls += 1
            return torch.tensor([-10.0 * " ".join(words).count("c") for words in sentences])

    compiler, scorer = build_letter_compiler(), CountingScorer()
    scores = create_ambiguous_scores(compiler, "the cat", "the hat")
    for weight, expected_weight in (None, 0.5), (0.25, 0.25):
        ((first, final),) = TwoPassDecoder(compiler, None, scorer, rescore_weight=weight)(*scores)
        old_scores = {hypothesis.text: hypothesis.lm_score for hypothesis in first.nbest(100)}
        for hypothesis in final.nbest(100):
            new_score = -10 * hypothesis.text.count("c")
            assert hypothesis.lm_score == pytest.approx(
                (1 - expected_weight) * old_scores[hypothesis.text] + expected_weight * new_score
            )
    assert scorer.calls == 2


def test_lattice_rescoring_interpolates_two_ngrams():
    compiler = build_letter_compiler()
    (first_lm, rescore_lm) = (NgramLM.estimate(map(str.split, TEXTS), n) for n in (1, 3))
    decoder = TwoPassDecoder(compiler, first_lm, rescore_lm, rescore_weight=0.7)
    best = decoder(*create_spike_scores(compiler, "we walk"))[0][1].best_path()
    assert best.lm_score == pytest.approx(
        0.3 * first_lm.score(best.words) + 0.7 * rescore_lm.score(best.words)
    )


@pytest.fixture(scope="module")
def gpt():
    pytest.importorskip("transformers")
    return NeuralLM("distilbert/distilgpt2")


@pytest.mark.slow
def test_causal_lm_batch_scores_equal_per_sentence_log_probabilities(gpt):
    sentences = [["THE", "CAT", "SAT"], [], ["we", "walked", "home", "together"], ["NASA", "won"]]
    expected = []
    for text in "The cat sat", "", "We walked home together", "NASA won":
        ids = torch.tensor([[50256, *gpt.tokenizer(text)["input_ids"], 50256]])
        expected.append(-gpt.model(ids, labels=ids).loss.item() * (ids.shape[1] - 1))
    for lm in gpt, NeuralLM(gpt.model, gpt.tokenizer, batch_tokens=1):
        assert lm.score_sentences(sentences) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_causal_lm_rescoring_corrects_first_pass_errors(gpt):
    compiler = build_letter_compiler()
    ((first, final),) = TwoPassDecoder(compiler, None, gpt)(
        *create_ambiguous_scores(compiler, "i am home", "i am hone")
    )
    assert final.best_words() == ["i", "am", "home"]
    ((first, final),) = TwoPassDecoder(compiler, None, gpt)(
        *create_ambiguous_scores(compiler, "thank you", "thank yot")
    )
    assert (first.best_path().text, final.best_path().text) == ("thank yot", "thank you")


@pytest.mark.slow
@pytest.mark.parametrize("word_count", [6, 7, 8, 9, 30])
def test_every_token_of_a_sentence_longer_than_the_context_is_scored_once(gpt, word_count):
    import transformers

    config = transformers.GPT2Config(n_positions=7, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    torch.nn.init.zeros_(model.lm_head.weight)  # All tokens are equally likely.
    (score,) = NeuralLM(model, gpt.tokenizer).score_sentences([["the"] * word_count])
    assert score == pytest.approx(-(word_count + 1) * math.log(config.vocab_size))


@pytest.mark.kenlm
@pytest.mark.parametrize("unk", ["absent", "placeholder", "counted"])
@pytest.mark.parametrize("lm_format", ["model", "probing", "trie"])
def test_kenlm_rescoring_equals_arpa_rescoring(tmp_path, lm_format, unk):
    kenlm, rng = pytest.importorskip("kenlm"), random.Random(0)
    sentences = [*map(str.split, TEXTS), *[["go", "<unk>"], ["<unk>"]] * (unk == "counted")]
    sentences += [["".join(rng.choices("abcdefgh", k=5))] for _ in range(1200)]
    vocabulary = ["<unk>"] * (unk == "placeholder")
    NgramLM.estimate(sentences, 3, vocabulary=vocabulary).to_arpa(arpa := tmp_path / "lm.arpa")
    if lm_format == "model":
        rescore_lm = kenlm.Model(str(arpa))
    elif shutil.which("build_binary"):
        subprocess.run(
            ["build_binary", lm_format, arpa, rescore_lm := tmp_path / "lm.bin"], check=True
        )
    else:
        pytest.skip("KenLM's build_binary is not on the path")

    compiler = build_letter_compiler()
    first_lm, scores = (
        NgramLM.estimate(sentences, 1),
        create_ambiguous_scores(compiler, "go hole", "go home"),
    )
    ((first, final),) = TwoPassDecoder(compiler, first_lm, rescore_lm, beam=40)(*scores)
    expected = {h.text: h.lm_score for h in first.best_sequences(100).rescore(arpa).nbest(100)}
    assert {"go hole", "go home"} <= expected.keys()
    assert {h.text: h.lm_score for h in final.nbest(100)} == pytest.approx(expected, abs=1e-3)
    if lm_format != "model":
        with pytest.raises(ValueError, match="rescore_lm"):
            Decoder(compiler, rescore_lm)
