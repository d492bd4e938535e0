"""The graphs and batches that the benchmarks of the loss share."""

import io
import random
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from common import get_data_directory, load_cmudict, read_librispeech_transcripts

from lfmmi_plugin import Graph, GraphCompiler, Lexicon, LFMMILoss, prefix_scores

TRANSCRIPT_COUNT, WORDS_PER_TRANSCRIPT = 281_000, 35  # as in LibriSpeech's training set


@dataclass
class BenchmarkBatch:
    scores: torch.Tensor
    lengths: torch.Tensor
    texts: list[str]
    targets: torch.Tensor
    target_lengths: torch.Tensor

    def run_lfmmi_step(self, loss: LFMMILoss) -> None:
        """Compute the loss, its three curves and the gradient."""
        result = loss(self.scores, self.lengths, self.texts)
        assert result.curves.predictive.shape == self.scores.shape[:2]
        torch.autograd.grad(result.loss, self.scores)

    def move_to(self, device: str) -> "BenchmarkBatch":
        """Return a copy with the scores and CTC's targets on `device`. Lengths stay on the host."""
        scores = self.scores.detach().to(device).requires_grad_()
        return replace(self, scores=scores, targets=self.targets.to(device))

    def __post_init__(self) -> None:
        self._time_major_scores = self.scores.detach().transpose(0, 1).contiguous().requires_grad_()

    def run_ctc_step(self) -> None:
        """Run torch's CTC loss on precomputed targets and normalised (T, B, V) scores."""
        arguments = self.targets, self.lengths, self.target_lengths
        value = torch.nn.functional.ctc_loss(self._time_major_scores, *arguments)
        torch.autograd.grad(value, self._time_major_scores)


@cache
def load_transcripts() -> tuple[list[str], list[str]]:
    """Return the transcripts that compilers are built from, and held-out transcripts."""
    return (
        read_librispeech_transcripts("dev_clean", load_phone_lexicon()),
        read_librispeech_transcripts("test_clean", load_phone_lexicon()),
    )


load_phone_lexicon = cache(load_cmudict)


@cache
def generate_english_texts() -> list[str]:
    """Concatenate random word pairs of real text, for about as many bigrams as a real corpus."""
    rng, words = np.random.default_rng(0), np.array(" ".join(load_transcripts()[0]).split(), object)
    starts = (
        rng.integers(len(words) - 1, size=(WORDS_PER_TRANSCRIPT // 2 + 1, 1))
        for _ in range(TRANSCRIPT_COUNT)
    )
    return [
        " ".join(words[(start + np.arange(2)).ravel()[:WORDS_PER_TRANSCRIPT]]) for start in starts
    ]


def generate_chinese_texts() -> list[str]:
    """Generate texts over 5,000 characters, sampled by Zipf's law."""
    rng, cumulative_weights = np.random.default_rng(0), np.cumsum(1 / np.arange(1, 5001))
    ranks = (
        np.searchsorted(
            cumulative_weights, cumulative_weights[-1] * rng.random(WORDS_PER_TRANSCRIPT)
        )
        for _ in range(TRANSCRIPT_COUNT)
    )
    return ["".join(map(chr, 0x4E00 + text_ranks)) for text_ranks in ranks]


def build_subword_lexicon(vocabulary_size: int) -> Lexicon:
    """Load WeNet's 5,000 word pieces, or train a model with another `vocabulary_size`."""
    if vocabulary_size == 5000:
        return Lexicon.from_sentencepiece(
            get_data_directory() / "lexicons/wenet_librispeech_unigram5000.model"
        )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(load_transcripts()[0]),
        model_writer=model,
        vocab_size=vocabulary_size - 1,
        minloglevel=2,
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model").write_bytes(model.getvalue())
        return Lexicon.from_sentencepiece(Path(directory, "model"))


def build_compiler(lexicon: Lexicon | None, **options) -> GraphCompiler:
    return GraphCompiler.from_texts(load_transcripts()[0], lexicon=lexicon, **options)


COMPILER_FACTORIES = {
    "500 pieces": lambda: GraphCompiler.from_texts(
        generate_english_texts(), lexicon=build_subword_lexicon(500)
    ),
    "5,000 pieces": lambda: GraphCompiler.from_texts(
        generate_english_texts(), lexicon=build_subword_lexicon(5000)
    ),
    "5,000 pieces, little text": lambda: build_compiler(build_subword_lexicon(5000)),
    "5,000 Chinese characters": lambda: GraphCompiler.from_texts(generate_chinese_texts()),
    "Characters": lambda: build_compiler(None),
    "Phones": lambda: build_compiler(load_phone_lexicon()),
    "Phone trigram": lambda: build_compiler(load_phone_lexicon(), order=3),
}


@cache
def get_compiler(name: str) -> GraphCompiler:
    return COMPILER_FACTORIES[name]()


def load_wsj_graph() -> Graph:
    return Graph.from_openfst(get_data_directory() / "graphs/den_fsm_wsj.txt")


def make_batch(
    lexicon: Lexicon, lengths: list[int], peak: float, padded_length: int = 0
) -> BenchmarkBatch:
    """Build a batch of held-out transcripts, at a normal speaking rate for 40 ms frames.

    The scores are noise, plus `peak` on one alignment in which 5% of the tokens are wrong.
    A `peak` of 0 is a flat start.
    """
    held_out, unit_count = load_transcripts()[1], len(lexicon.units)
    if not lexicon.spaces:  # Each character is a word.
        held_out = [" ".join(random.choices(list(lexicon), k=20)) for _ in range(100)]
    logits = torch.randn(len(lengths), max(*lengths, padded_length), unit_count) * (
        peak / 10 if peak else 0.01
    )
    texts, targets = [], []
    for row, frame_count in enumerate(lengths):
        words = [
            word
            for text in random.choices(held_out, k=frame_count // 20 + 3)
            for word in text.split()
        ]
        words, token_counts = words[: max(frame_count // 10, 1)], []
        for word in words:
            token_counts.append(len(lexicon.spell([word])[0][0]))
        words = words[: max(np.searchsorted(np.cumsum(token_counts), frame_count // 2.5), 1)]
        target = [lexicon.units.index(unit) for word in words for unit in lexicon[word][0]]
        noisy_target = [
            unit if random.random() > 0.05 else random.randrange(unit_count) for unit in target
        ]
        path = torch.zeros(frame_count, dtype=torch.long)
        path[sorted(random.sample(range(0, frame_count, 2), len(target)))] = torch.tensor(
            noisy_target
        )
        logits[row, torch.arange(frame_count), path] += peak
        texts.append(" ".join(words))
        targets.append(torch.tensor(target))
    scores = logits.log_softmax(dim=2).requires_grad_()
    return BenchmarkBatch(
        scores,
        torch.tensor(lengths),
        texts,
        torch.cat(targets),
        torch.tensor(list(map(len, targets))),
    )


def generate_random_scores(
    graph: Graph, batch_size: int, frame_count: int, scale: float = 1.0
) -> torch.Tensor:
    logits = scale * torch.randn(batch_size, frame_count, int(graph.units.max()) + 1)
    return logits.log_softmax(dim=2).requires_grad_()


def run_forward_backward(graph: Graph, scores: torch.Tensor) -> torch.Tensor:
    """Run forward-backward on one shared `graph`, with both curves. Return the total scores."""
    total = prefix_scores(scores, [scores.shape[1]] * len(scores), graph).total
    torch.autograd.grad(total.sum(), scores)
    return total.detach()
