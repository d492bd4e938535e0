"""Tests of the non-words and the noise that `recipe=fsdd` trains on."""

from collections import Counter

import numpy as np
import pytest
import soundfile

from lfmmi_plugin import Lexicon, LFMMIError
from lfmmi_plugin.recipes import fsdd
from lfmmi_plugin.recipes.manifests import get_transcript, read_utterances
from lfmmi_plugin.recipes.negatives import SAMPLING_RATE, find_room_noise, splice_words


def create_word(onset_frequency, vowel_frequency, onset_seconds=0.15):
    """Create a faint tone for the onset, then 0.3 s of a loud one for the vowel."""
    onset, vowel = (np.arange(int(x * SAMPLING_RATE)) / SAMPLING_RATE for x in (onset_seconds, 0.3))
    return np.r_[
        0.01 * np.sin(2 * np.pi * onset_frequency * onset),
        0.5 * np.sin(2 * np.pi * vowel_frequency * vowel),
    ]


def find_peak_frequency(samples):
    return np.abs(np.fft.rfft(samples, SAMPLING_RATE)).argmax()


@pytest.fixture
def corpus_directory(tmp_path):
    (directory := tmp_path / "recordings").mkdir()
    for digit in 1, 2, 4:
        for index in 0, 5, 6, 7:
            word = create_word(700 * digit, 200 * digit)
            soundfile.write(directory / f"{digit}_ann_{index}.wav", word, SAMPLING_RATE)
    return directory


def test_splice_has_the_first_onset_and_the_second_vowel():
    spliced = splice_words(create_word(3000, 300), create_word(2000, 500, onset_seconds=0.4) / 10)
    assert len(spliced) / SAMPLING_RATE == pytest.approx(0.45, abs=0.02)
    assert [find_peak_frequency(x) for x in (spliced[:1000], spliced[1600:])] == [3000, 500]
    assert spliced[1600:].max() == pytest.approx(0.5, rel=0.05)


def test_room_noise_is_a_window_without_speech():
    assert find_peak_frequency(find_room_noise(create_word(3000, 300))) == 3000
    assert find_room_noise(create_word(3000, 300, onset_seconds=0.05)) is None


def test_non_words_are_only_in_training_and_out_of_grammar(corpus_directory, tmp_path):
    (speech_directory := tmp_path / "speech/reader").mkdir(parents=True)
    stereo = np.tile(create_word(900, 1500)[:, None], (4, 2))
    soundfile.write(speech_directory / "a.FLAC", stereo, 22050)
    soundfile.write(speech_directory / "short.wav", np.zeros(9), 16000)
    output_directory = tmp_path / "data"
    options = {"left_out": ["four"], "noise": 5, "non_words": 30}
    fsdd.prepare(output_directory, corpus_directory, **options, other_speech=tmp_path / "speech")

    train, valid, test = (
        Counter(map(get_transcript, read_utterances(output_directory / f"{split}.jsonl.gz")))
        for split in ("train", "valid", "test")
    )
    assert (train[""], train["other"], train["one"] + train["two"]) == (5, 30, 4 + 10)
    assert (set(valid), set(test)) == ({"one", "two"}, {"one", "two", "four"})
    lexicon = Lexicon.from_file(output_directory / "lexicon.txt")
    compiler = fsdd.build_compiler(train, lexicon=lexicon, out_of_grammar=0.01)
    assert set(compiler.word_model.words) == {"one", "two"}


def test_other_speech_must_have_readable_audio(corpus_directory, tmp_path):
    options = {"non_words": 1, "other_speech": tmp_path / "speech"}
    with pytest.raises(LFMMIError, match=r"prepare\.other_speech: .*speech"):
        fsdd.prepare(tmp_path / "data", corpus_directory, **options)
    (tmp_path / "speech").mkdir()
    (tmp_path / "speech/broken.wav").write_text("not audio")
    with pytest.raises(LFMMIError, match=r"broken\.wav"):
        fsdd.prepare(tmp_path / "data", corpus_directory, **options)
