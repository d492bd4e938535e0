"""LF-MMI scores of many candidate texts for one utterance, for other decoders to use."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..forward_backward.cpu.backend import run_passes
from ..forward_backward.cpu.batch_scores import BatchScores, scan_scores
from ..forward_backward.total_scores import (
    COMPLETED,
    ENDED,
    ONGOING,
    PRECISION_ERROR_MESSAGE,
    TotalScores,
    is_beyond_precision,
)
from ..graphs.batch import GraphBatch, pack_graphs
from ..graphs.compiler import GraphCompiler
from ..graphs.graph import Graph
from ..inputs.scores import validate_utterance_scores
from ..language.words import require_list
from ..loss.result import Curves, compute_curves, compute_log_ratio, get_last_frame
from ..utils.threads import get_thread_count, validate_threads
from ..utils.validation import LFMMIError
from .total_scores import compute_candidate_total_scores

Candidate = str | Sequence[str] | Sequence[int]


class HypothesisScorer:
    """An LF-MMI scorer of candidate texts for one utterance, for use by another decoder.

    The constructor computes the denominator once. Results are float64 CPU tensors, with no grad.

    A candidate is a text. Under a token LM it may also be a list of units, by name or by index in
    `lexicon.units`, so that it can end in the middle of a word.

    >>> compiler = GraphCompiler.from_texts(["turn on", "turn off"])
    >>> scorer = HypothesisScorer(compiler, torch.zeros(20, compiler.num_outputs))
    >>> scorer.prefix_scores(["turn", ["t", "u"]]).shape
    torch.Size([2])

    Args:
        compiler: the compiler that the model was trained with.
        scores: (T, V) float, the frames of one utterance without padding.
        threads: the number of CPU threads, as for `LFMMILoss`.
    """

    def __init__(
        self, compiler: GraphCompiler, scores: Tensor, *, threads: int | None = None
    ) -> None:
        self._threads = get_thread_count(validate_threads(threads))
        frames = validate_utterance_scores(scores, compiler.num_outputs, "scores")
        self.compiler = compiler
        lengths = np.array([len(frames)])
        self._batch_scores = scan_scores(frames[None].copy(), lengths, compiler.acoustic_scale)
        self._denominator_scores = self._compute_total_scores(
            compiler.denominator, self._batch_scores
        )

    def curves(self, candidates: Sequence[Candidate]) -> Curves:
        """Return the prefix curves of N `candidates`, each (N, T), as `LFMMILoss` computes them."""
        graphs = self._build_numerators(candidates)
        numerators = self._compute_total_scores(
            graphs, self._batch_scores.repeat_utterance(len(graphs.bounds))
        )
        return compute_curves(numerators, self._denominator_scores, has_compiled_graphs=True)

    def log_posteriors(self, candidates: Sequence[Candidate]) -> Tensor:
        """Return (N,) the score of each candidate as a complete sentence: log P(W | all frames).

        For an n-best list this is much faster than `curves`, if the first candidate is probable.
        """
        totals = compute_candidate_total_scores(
            self._build_numerators(candidates), self._batch_scores, self._threads
        )
        _check_score_precision(totals, are_candidates=True)
        return compute_log_ratio(
            torch.from_numpy(totals), self._denominator_scores.total, clamp_to_zero=True
        )

    def prefix_scores(self, candidates: Sequence[Candidate]) -> Tensor:
        """Return (N,) each candidate's prefix score: the log-sum of `ended` over all frames."""
        return self.curves(candidates).ended.logsumexp(dim=1)

    def _build_numerators(self, candidates: Sequence[Candidate]) -> GraphBatch:
        require_list(candidates, "candidates", "texts")
        compiler, builder = self.compiler, self.compiler.token_numerators
        texts = [candidate for candidate in candidates if isinstance(candidate, str)]
        if compiler.word_lm is None and 0 < len(texts) == len(candidates):
            return builder.build_frame_graphs(list(map(builder.encode_text, texts)))
        return pack_graphs(list(map(self._build_numerator, candidates)))

    def _build_numerator(self, candidate: Candidate) -> Graph:
        if isinstance(candidate, str):
            return self.compiler.numerator(candidate)
        return self.compiler.numerator_of_units(candidate)

    def _compute_total_scores(
        self, graphs: Graph | GraphBatch, batch_scores: BatchScores
    ) -> TotalScores:
        total_scores = run_passes([graphs], batch_scores, self._threads)[0].total_scores
        _check_score_precision(
            total_scores[:, :, -1:], are_candidates=not isinstance(graphs, Graph)
        )
        curves = torch.from_numpy(total_scores).transpose(0, 1)[[ENDED, ONGOING, COMPLETED]]
        return TotalScores(get_last_frame(curves[ENDED]), curves)


def _check_score_precision(total_scores: np.ndarray, are_candidates: bool) -> None:
    """Raise an error for the first row of `total_scores` whose magnitude is beyond precision."""
    if rows := is_beyond_precision(total_scores).nonzero()[0].tolist():
        name = f"candidate {rows[0]}" if are_candidates else "the utterance"
        raise LFMMIError(f"{name}: {PRECISION_ERROR_MESSAGE}")
