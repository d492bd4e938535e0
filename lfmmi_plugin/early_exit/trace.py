"""The per-frame results of the search, which need no reference transcript."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .sentences import SentenceTree


@dataclass(frozen=True, eq=False)
class Leader:
    """The best hypothesis (most probable sentence) per frame under one curve. Each array is (T,).

    Attributes:
        sentences: the tree that holds the words.
        ids: the best hypothesis's id in `sentences`.
        confidence: the best hypothesis's posterior, as a probability.
        runner_up: the posterior of the second most probable sentence, or of the garbage model if
            that is higher.
        held: the number of consecutive frames, including this one, with this best hypothesis.
    """

    sentences: SentenceTree
    ids: np.ndarray
    confidence: np.ndarray
    runner_up: np.ndarray
    held: np.ndarray

    @cached_property
    def words(self) -> np.ndarray:
        """A tuple of words for each frame."""
        distinct, index = np.unique(self.ids, return_inverse=True)
        tuples = (tuple(self.sentences.get_words(sentence_id)) for sentence_id in distinct.tolist())
        return np.fromiter(tuples, object, len(distinct))[index]

    def part(self, entries: slice) -> Leader:
        """Return the slice `entries` of every array, as a new `Leader`."""
        arrays = self.ids, self.confidence, self.runner_up, self.held
        return Leader(self.sentences, *(array[entries] for array in arrays))


class Trace(NamedTuple):
    """The per-frame input of an exit rule for one utterance, as returned by `ExitDecoder.traces`.

    The best hypothesis is the most probable sentence. Entry `t` of each (T,) array depends only on
    the frames `0..t`.

    >>> import torch
    >>> from lfmmi_plugin import ExitDecoder, GraphCompiler
    >>> compiler = GraphCompiler.from_grammar({"go": 3, "no": 1})
    >>> (trace,) = ExitDecoder(compiler).traces(torch.zeros(1, 3, compiler.num_outputs), [3])
    >>> trace.heard.tolist(), trace.predictive.words[0]
    ([1, 2, 3], ('go',))

    Attributes:
        predictive: the best hypothesis, given that more audio may follow. It may include words
            that have not been spoken yet.
        ended: the best hypothesis, if the audio ended here. Where no sentence can have ended, it
            has the words of `predictive` and the confidence 0.
        heard: the number of frames processed.
        pause: the number of consecutive frames whose non-speech probability exceeds 0.5.
        spoke: whether the probability that a word has started exceeds 0.5.
        ending: the probability that the sentence is complete.
        committed: the number of words that can no longer change.
        dropped: the fraction of the probability mass that has been pruned so far.
        outside: the garbage model's posterior: the probability that the speech is none of the
            active sentences.
        has_evidence: whether speech has started, and the audio has changed the best hypothesis of
            `predictive` or raised its posterior above its prior.
    """

    predictive: Leader
    ended: Leader
    heard: np.ndarray
    pause: np.ndarray
    spoke: np.ndarray
    ending: np.ndarray
    committed: np.ndarray
    dropped: np.ndarray
    outside: np.ndarray
    has_evidence: np.ndarray

    def part(self, entries: slice) -> Trace:
        """Return the slice `entries` of every field, as a new `Trace`."""
        hypotheses = self.predictive.part(entries), self.ended.part(entries)
        return Trace(*hypotheses, *(field[entries] for field in self[2:]))

    @classmethod
    def join(cls, traces: Sequence[Trace]) -> Trace:
        """Concatenate `traces`, which must hold at least one trace."""
        predictive, ended, *other_fields = zip(*traces, strict=True)
        sentences = SentenceTree()
        renumbered = [sentences.merge_tree(hypothesis.sentences) for hypothesis in predictive]

        def join_hypotheses(hypotheses: Sequence[Leader]) -> Leader:
            pairs = zip(renumbered, hypotheses, strict=True)
            arrays = ((ids[x.ids], x.confidence, x.runner_up, x.held) for ids, x in pairs)
            return Leader(sentences, *map(np.concatenate, zip(*arrays, strict=True)))

        return cls(
            join_hypotheses(predictive), join_hypotheses(ended), *map(np.concatenate, other_fields)
        )
