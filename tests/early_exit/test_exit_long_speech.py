"""Tests of early exit on multi-minute streams, and of edit distances for long transcripts."""

import pickle
import random

import kaldialign
import pytest
import torch
from synthetic_scores import TEXTS, build_letter_compiler, create_spike_scores

from lfmmi_plugin import ExitDecoder, NgramLM
from lfmmi_plugin.early_exit.sentences import EMPTY_SENTENCE, SentenceTree


@pytest.mark.parametrize("commit", [None, 0.99])
def test_earlier_ambiguities_do_not_evict_new_words(commit):
    """Each "cat" may be "sat", so ten of them already give over 1,000 sequences."""
    compiler, lm = build_letter_compiler(), NgramLM.estimate(map(str.split, TEXTS), 2)
    ambiguous_scores = torch.logaddexp(
        create_spike_scores(compiler, "i cat ")[0], create_spike_scores(compiler, "i sat ")[0]
    )[0]
    # The first token of "walked" scores below a competitor's, and the later ones disambiguate it.
    final_scores = torch.logaddexp(
        create_spike_scores(compiler, "xalked ")[0], create_spike_scores(compiler, "walked ")[0] - 6
    )[0]
    stream = ExitDecoder(compiler, None, lm=lm, commit=commit).stream()
    for _ in range(1500):  # enough for the sentence's probability to underflow
        stream.feed(ambiguous_scores)
    stream = pickle.loads(pickle.dumps(stream))
    stream.feed(final_scores)
    words = stream.finish().words
    assert (len(words), words[-1]) == (3001, "walked")
    assert set(words[1:-1:2]) <= {"cat", "sat"}


@pytest.mark.parametrize("commit", [None, 0.99])
def test_search_recovers_after_many_oov_words(commit):
    """Each OOV word raises the garbage model relative to all sentences, by 1,000+ nats in total."""
    compiler, lm = build_letter_compiler(), NgramLM.estimate(map(str.split, TEXTS), 2)
    stream = ExitDecoder(compiler, None, lm=lm, open_vocabulary=False, commit=commit).stream()
    assert (
        stream.feed(
            create_spike_scores(compiler, "the quizzxj cat sat " * 100, 12)[0][0]
        ).confidence
        < 1e-50
    )
    stream.feed(create_spike_scores(compiler, "we walked home " * 15, 12)[0][0])
    final = stream.finish()
    assert (final.words.count("sat"), final.words[-3:]) == (100, ["we", "walked", "home"])
    assert commit is None or final.committed == final.words


@pytest.mark.parametrize("by_character", [False, True])
@pytest.mark.parametrize("reference_length", [0, 1, 7, 150])
def test_edit_distances_match_kaldialign(reference_length, by_character):
    rng = random.Random(reference_length)
    sentences = SentenceTree()
    words_by_id = {EMPTY_SENTENCE: []}
    for _ in range(300):
        parent, word = rng.choice(list(words_by_id)[-4:]), rng.choice(["a", "b", "ab", "ca"])
        words_by_id[sentences.append_word(parent, word)] = [*words_by_id[parent], word]
    reference = rng.choices(["a", "b", "c"] + ["ab"] * (not by_character), k=reference_length)
    distances = sentences.compute_edit_distances(reference, by_character)
    sampled_ids = rng.sample(list(words_by_id), 100)
    for sentence_id in sampled_ids:
        hypothesis = (
            list("".join(words_by_id[sentence_id])) if by_character else words_by_id[sentence_id]
        )
        assert distances[sentence_id] == kaldialign.edit_distance(reference, hypothesis)["total"]
        assert sentences.get_words(sentence_id) == words_by_id[sentence_id]
