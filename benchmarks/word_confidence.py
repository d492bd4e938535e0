"""The confidences of a transcript's words, on wav2vec 2.0's scores: their fit, and their quality.

The logistic map is fitted on half of the LibriSpeech speakers, and tested on the other half. A
planted error is a random word, the most similar word in spelling, an extra word, or any word of a
transcript for audio without speech. Real errors are those of Harper Valley's machine transcripts.
"""

import difflib
import random
from functools import cache

import harper_valley_speech
import kaldialign
import numpy as np
import real_speech
import torch
import transformers
from transcript_errors import compute_auc

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, align
from lfmmi_plugin.alignment import word_confidence
from lfmmi_plugin.alignment.greedy_transcript import get_transcriber
from lfmmi_plugin.alignment.spans import find_best_alignment

ROUNDS = 3  # trials per error type and utterance
ERROR_TYPES = "random", "similar", "extra", "no speech"
ERROR_RATE = 0.1  # the total weight of the wrong words, in the fit and in the NCE
SENTENCES = real_speech.read_sentences(with_novels=False)
WORD_POOL = [word for words in SENTENCES for word in words]
VOCABULARY = sorted(set(WORD_POOL))


@cache
def find_similar_word(word):
    candidates = [x for x in VOCABULARY if x != word and abs(len(x) - len(word)) <= 1]
    return difflib.get_close_matches(word, candidates, n=1, cutoff=0.0)[0]


@cache
def compute_noise_scores(seed):
    """Return the scores of three seconds of noise, whose spectral slope depends on `seed`."""
    rng = np.random.default_rng(seed)
    spectrum = np.fft.rfft(rng.normal(size=48_000)) / np.arange(1, 24_002) ** rng.uniform(0, 1)
    return real_speech.compute_sample_scores(np.fft.irfft(spectrum))


def iterate_planted_errors(utterances, noise_seeds):
    """Yield an utterance, its words with one error, the error's index and its type."""
    rng = random.Random(0)
    for utterance in utterances * ROUNDS:
        words = utterance.text.split()
        for error_type in ERROR_TYPES:
            if error_type == "no speech":
                noise = utterance._replace(scores=compute_noise_scores(rng.choice(noise_seeds)))
                yield noise, words[:6], rng.randrange(len(words[:6])), error_type
                continue
            index = rng.randrange(len(words))
            is_similar = error_type == "similar"
            word = find_similar_word(words[index]) if is_similar else rng.choice(WORD_POOL)
            if word != words[index]:
                remainder = words[index + (error_type != "extra") :]
                yield utterance, [*words[:index], word, *remainder], index, error_type


def compute_features(compiler, utterance, words):
    table, scores = compiler.token_table, utterance.scores.numpy()
    alignment = find_best_alignment(table, scores, " ".join(words))
    log_posteriors = word_confidence.compute_frame_posteriors(compiler, scores)
    pairs = zip(*word_confidence.compute_features(table, log_posteriors, alignment), strict=True)
    return [feature for window, feature in pairs if window.word_index is not None]


def compute_confidences(compiler, utterance, words):
    """Return each word's confidence. All are 0 if the words do not fit the frames."""
    scores = utterance.scores
    (hypothesis,) = align(compiler, scores[None], [len(scores)], [" ".join(words)])
    return np.array(hypothesis.confidences if hypothesis else [0.0] * len(words))


def find_matches(words, other_words):
    """Return whether each of `words` is matched in an alignment with `other_words`."""
    return np.array([a == b for a, b in kaldialign.align(words, other_words, "") if a], bool)


def compute_cross_entropy(right_probabilities, wrong_probabilities):
    right_term = (1 - ERROR_RATE) * right_probabilities.log().mean()
    return -right_term - ERROR_RATE * (-wrong_probabilities).log1p().mean()


def fit_logistic_map(compiler, utterances):
    right = [x for u in utterances for x in compute_features(compiler, u, u.text.split())]
    errors = iterate_planted_errors(utterances, noise_seeds=range(8))
    wrong = [compute_features(compiler, u, words)[index] for u, words, index, _ in errors]
    parameters = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        logits = (torch.tensor(np.array(x)) @ parameters for x in (right, wrong))
        (loss := compute_cross_entropy(*map(torch.sigmoid, logits))).backward()
        return loss

    optimizer.step(compute_loss)
    return parameters.tolist()


def evaluate_planted_errors(name, compiler, decoder, utterances):
    right, is_decoded = [], []
    for u in utterances:
        right += compute_confidences(compiler, u, words := u.text.split()).tolist()
        (hypothesis,) = decoder.best_paths(u.scores[None], [len(u.scores)])
        is_decoded += find_matches(words, hypothesis.words).tolist()
    errors = list(iterate_planted_errors(utterances, noise_seeds=range(8, 16)))
    wrong = np.array([compute_confidences(compiler, u, words)[i] for u, words, i, _ in errors])
    right, types = np.array(right), np.array([error[-1] for error in errors])
    prior = torch.tensor([1 - ERROR_RATE])
    entropy = compute_cross_entropy(torch.tensor(right), torch.tensor(wrong))
    cells = [
        f"{np.mean(right[is_decoded] < 0.5):.1%} of {sum(is_decoded)}",
        f"{np.mean(right < 0.5):.1%}",
        ", ".join(f"{np.mean(wrong[types == x] < 0.5):.0%}" for x in ERROR_TYPES),
        f"{compute_auc(-wrong, -right):.3f}",
        f"{1 - entropy / compute_cross_entropy(prior, prior):.2f}",
    ]
    print("", name, *cells, "", sep=" | ")


def evaluate_real_errors(compiler, segments):
    confidences, is_right, is_greedy = [], [], []
    for segment in segments:
        words = segment.machine_text.split()
        if words and all(word.replace("'", "").isalpha() for word in words):
            best_units = segment.scores.argmax(dim=1).numpy()
            greedy = [word.text for word in get_transcriber(compiler.token_table)(best_units)]
            confidences += compute_confidences(compiler, segment, words).tolist()
            is_right += find_matches(words, segment.text.split()).tolist()
            is_greedy += find_matches(words, greedy).tolist()
    confidences, is_wrong, is_greedy = (
        np.array(confidences),
        ~np.array(is_right),
        np.array(is_greedy),
    )
    print(f"\nHarper Valley: {is_wrong.sum()} of {len(is_wrong)} words are wrong")
    print("| Method | Flagged | Precision | Recall | AUC |")
    methods = {f"Confidence below {x}": (confidences < x, confidences) for x in (0.5, 0.95)}
    for name, (is_flagged, ranks) in (
        methods | {"Greedy mismatch": (~is_greedy, is_greedy)}
    ).items():
        rates = is_flagged.mean(), is_wrong[is_flagged].mean(), is_flagged[is_wrong].mean()
        auc = compute_auc(ranks[~is_wrong], ranks[is_wrong])
        print("", name, *(f"{rate:.1%}" for rate in rates), f"{auc:.3f}", "", sep=" | ")


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    lexicon = Lexicon.from_tokenizer(tokenizer)
    compiler = GraphCompiler.from_texts(map(" ".join, SENTENCES), lexicon=lexicon)
    decoder = Decoder(compiler, real_speech.prepare_trigram_file(with_novels=True))
    clean, noisy = (real_speech.build_folds("librispeech", x)[0] for x in (False, True))
    weights = fit_logistic_map(compiler, clean.tuning + noisy.tuning)
    print(f"Fitted weights: {np.round(weights, 2)}. In use: {word_confidence.WEIGHTS}")
    print("| Speech | Flagged: decoded words | All true words | Errors found | AUC | NCE |")
    for name, utterances in {
        "LibriSpeech": clean.evaluation,
        "LibriSpeech, noisy": noisy.evaluation,
        "speechocean762": real_speech.load_utterances("test", noisy=False),
    }.items():
        evaluate_planted_errors(name, compiler, decoder, utterances)
    evaluate_real_errors(compiler, harper_valley_speech.load_segments("test"))


if __name__ == "__main__":
    main()
