"""Detecting transcript errors with wav2vec 2.0's scores, and the cost of the list and the tab.

One word of a real transcript is replaced, inserted or deleted. New words are sampled from other
transcripts, by their frequency there.
"""

import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import kaldialign
import numpy as np
import pytorch_lightning as pl
import real_speech
import torch
import transformers
from common import describe_machine
from torch.nn.utils.rnn import pad_sequence

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, PrefixCurveCallback
from lfmmi_plugin.alignment.alignment_graph import AlignmentGraphBuilder
from lfmmi_plugin.alignment.greedy_transcript import get_transcriber
from lfmmi_plugin.alignment.low_confidence import estimate_confidence
from lfmmi_plugin.alignment.spans import find_word_spans

ROUNDS = 5  # trials per error type and utterance
ERROR_TYPES = "replaced", "inserted", "deleted"


def corrupt_words(words, error_type, word_pool, rng):
    """Return `words` with one error, and its position. A deletion has a half-integer position."""
    index = rng.randrange(len(words) + (error_type == "inserted"))
    if error_type == "deleted":
        return words[:index] + words[index + 1 :], index - 0.5
    new_word = rng.choice(word_pool)
    while error_type == "replaced" and new_word == words[index]:
        new_word = rng.choice(word_pool)
    return [*words[:index], new_word, *words[index + (error_type == "replaced") :]], index


def compute_error_scores(loss, scores, words):
    """Return each method's error score for `words`, and its error position or None."""
    text, token_table = " ".join(words), loss.compiler.token_table
    result = loss(scores[None], [len(scores)], [text])
    word_scores = result.word_scores()
    index = min(range(len(word_scores)), key=lambda i: word_scores[i].confidence)
    is_gap = not word_scores[index].word
    position = sum(bool(entry.word) for entry in word_scores[:index]) - 0.5 * is_gap

    # The greedy baseline locates the error at the first word where its hypothesis differs.
    hypothesis = [word.text for word in get_transcriber(token_table)(scores.argmax(dim=1).numpy())]
    pairs = kaldialign.align(words, hypothesis, "")
    first_mismatch = next((i for i, (a, b) in enumerate(pairs) if a != b), 0)
    character_errors = kaldialign.edit_distance(list(text), list(" ".join(hypothesis)))["total"]

    # CTC alignment scores: the mean probability of a word's tokens on the best path, and the
    # mean log probability of its frames and those before it.
    builder = AlignmentGraphBuilder(token_table, [(word,) for word in words])
    path = builder.find_best_path(scores.numpy())
    frame_scores, spans = path.unit_scores, find_word_spans(path, len(words))
    token_means = [np.exp(frame_scores[a:b][path.is_token[a:b]]).mean() for a, b in spans]
    boundaries = [0, *spans[:-1, 1], len(scores)]
    frame_means = [frame_scores[a:b].mean() for a, b in pairwise(boundaries)]
    return {
        "Lowest word confidence": (-word_scores[index].confidence, position),
        "Lowest word score": (-min(entry.score for entry in word_scores), None),
        "Largest fall of `on_track`": (
            -estimate_confidence(*result.get_curves_and_word_counts()[0]),
            None,
        ),
        "`log_posterior`": (-result.log_posterior.item(), None),
        "Greedy word error rate": (
            sum(a != b for a, b in pairs) / len(words),
            sum(bool(a) for a, _ in pairs[:first_mismatch]) - 0.5 * (not pairs[first_mismatch][0]),
        ),
        "Greedy character error rate": (character_errors / len(text), None),
        "CTC alignment, a word's tokens": (-min(token_means), np.argmin(token_means)),
        "CTC alignment, a word's frames": (-min(frame_means), np.argmin(frame_means)),
    }


def compute_auc(positives, negatives):
    positives, negatives = np.array(positives)[:, None], np.array(negatives)
    return np.mean((positives > negatives) + 0.5 * (positives == negatives))


def evaluate_detection(loss, utterances, word_pool):
    rng, trials = random.Random(0), []
    clean_results = [
        compute_error_scores(loss, utterance.scores, utterance.text.split())
        for utterance in utterances
    ]
    for utterance in utterances * ROUNDS:
        for error_type in ERROR_TYPES:
            words, position = corrupt_words(utterance.text.split(), error_type, word_pool, rng)
            if words:
                trials.append(
                    (error_type, position, compute_error_scores(loss, utterance.scores, words))
                )
    print(f"{len(trials)} wrong transcripts against {len(clean_results)} right ones")
    print("| Method | AUC |", " | ".join(ERROR_TYPES), "| Within a word |")
    for method in clean_results[0]:
        clean_scores = [result[method][0] for result in clean_results]
        groups = (
            [x[method][0] for error_type, _, x in trials if error_type in selected_types]
            for selected_types in (ERROR_TYPES, *ERROR_TYPES)
        )
        areas = (f"{compute_auc(group, clean_scores):.3f}" for group in groups)
        is_localized = [
            abs(x[method][1] - position) <= 1
            for _, position, x in trials
            if x[method][1] is not None
        ]
        print(
            "",
            method,
            *areas,
            f"{np.mean(is_localized):.1%}" if is_localized else "",
            "",
            sep=" | ",
        )


class PrecomputedScoresModel(pl.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def validation_step(self, batch, _):
        self.loss(*batch[:3], ids=batch[3])


def run_validation(loss, utterances, callbacks, logger=False):
    """Validate on `utterances`. Return the logged scalars and the elapsed seconds."""

    def collate_rows(rows):
        scores = [utterances[row].scores for row in rows]
        texts = [utterances[row].text for row in rows]
        return pad_sequence(scores, True), list(map(len, scores)), texts, list(map(str, rows))

    trainer = pl.Trainer(callbacks=callbacks, logger=logger, enable_progress_bar=False)
    loader = torch.utils.data.DataLoader(range(len(utterances)), 32, collate_fn=collate_rows)
    start = time.perf_counter()
    logged = trainer.validate(PrecomputedScoresModel(loss), loader, verbose=False)[0]
    return logged, time.perf_counter() - start


def measure_large_validation(loss, utterances):
    sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
    from browser import Browser, serve_tensorboard

    repeated = (utterances * 100)[:5000]
    with tempfile.TemporaryDirectory() as directory:
        _, baseline_seconds = run_validation(loss, repeated, [])
        _, seconds = run_validation(
            loss, repeated, [PrefixCurveCallback()], pl.loggers.TensorBoardLogger(directory)
        )
        log_bytes = sum(path.stat().st_size for path in Path(directory).rglob("events*"))
        print(
            f"5,000 utterances: {log_bytes / 1e6:.2f} MB, "
            f"{seconds:.1f} s against {baseline_seconds:.1f} s"
        )
        browser = Browser()
        with browser.driver, serve_tensorboard(directory) as address:
            time.sleep(3)  # Wait for TensorBoard to load the event files.
            start = time.perf_counter()
            browser.open_tab(address)
            loaded = time.perf_counter()
            browser.find_element("#utterances")
            rendered = time.perf_counter()
            browser.click_element("tr[data-name]")
            browser.find_element("#detail svg")
            print(
                f"TensorBoard's page {loaded - start:.2f} s, "
                f"then the tab {rendered - loaded:.2f} s, "
                f"and an utterance {time.perf_counter() - rendered:.2f} s"
            )


@torch.no_grad()
def main() -> None:
    lexicon = Lexicon.from_tokenizer(
        transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    )
    sentences = real_speech.read_sentences(with_novels=False)
    loss = LFMMILoss(
        GraphCompiler.from_texts(map(" ".join, sentences), lexicon=lexicon), frame_shift=0.02
    )
    print(describe_machine())
    clean, noisy = (real_speech.load_utterances("librispeech", x) for x in (False, True))
    for utterances in clean, noisy:
        evaluate_detection(loss, utterances, [word for words in sentences for word in words])
    for utterances in clean, noisy, real_speech.load_utterances("test", noisy=False):
        logged, _ = run_validation(loss, utterances, [PrefixCurveCallback()])
        names = "never_settles", "word_posterior", "time_in_doubt"
        print({name: round(logged[f"val/{name}"], 3) for name in names})
    measure_large_validation(loss, noisy)


if __name__ == "__main__":
    main()
