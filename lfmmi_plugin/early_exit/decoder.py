"""Frame-by-frame decoding with an exit rule, for batches and for streams."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..files import StrPath
from ..graphs.compiler import GrammarSentences, GraphCompiler
from ..inputs.blank_check import BlankCheck
from ..inputs.scores import Lengths, split_batch_scores, validate_utterance_scores
from ..language.ngram import NgramLM
from ..utils.threads import get_thread_count, map_on_threads, validate_threads
from ..utils.validation import LFMMIError, validate_float, validate_frame_shift
from .options import SearchOptions
from .proposals import ProposalEvent, get_active_proposals
from .rules import (
    ENDED,
    PREDICTIVE,
    WAIT,
    ExitRule,
    PosteriorThreshold,
    compute_verdicts,
    validate_rule,
)
from .search_factory import SearchFactory
from .sentences import EMPTY_SENTENCE
from .trace import Trace

_MAX_CHUNK_FRAMES = 256  # A stream splits larger chunks, and checks for an exit after each split.


@dataclass(frozen=True)
class Decision:
    """The current result of a stream.

    >>> ExitDecoder(GraphCompiler.from_grammar({"go": 3, "no": 1})).stream().decision.words
    ['go']

    Attributes:
        words: the most probable sentence. It is empty if the speech is rejected as out of grammar.
        confidence: the sentence's posterior, as a probability.
        committed: the prefix of `words` that can no longer change.
        exited: whether the rule has fired. The decision does not change after that.
        frames: the number of frames that the decision is based on.
        time: the audio that those frames need, look-ahead included: in seconds if there is a frame
            shift, else in frames.
        proposal: the words of the active proposal, which may still be withdrawn, or None.
        events: the proposal events since the previous decision, in order.
    """

    words: list[str]
    confidence: float
    committed: list[str]
    exited: bool
    frames: int
    time: float
    proposal: list[str] | None = None
    events: list[ProposalEvent] = field(default_factory=list, compare=False)

    @property
    def text(self) -> str:
        """The words, joined by spaces."""
        return " ".join(self.words)


class ExitDecoder:
    """A decoder that finds the most probable sentence after every frame, until a rule fires.

    >>> compiler = GraphCompiler.from_grammar(["go", "no"])
    >>> scores = torch.full((1, 9, compiler.num_outputs), -9.0)
    >>> scores[0, :, 0] = scores[0, 2, compiler.outputs.index("g")] = 0.0
    >>> scores[0, 2, 0] = -9.0
    >>> (decision,) = ExitDecoder(compiler, PosteriorThreshold(0.99)).decide(scores, [9])
    >>> decision.words, decision.frames
    (['go'], 3)

    Args:
        compiler: the model's compiler. Its word LM or grammar is used, unless `grammar` or `lm` is
            given. With neither, every sequence of the lexicon's words is possible.
        rule: the exit rule. With None, the decoder never exits early.
        propose: a more eager rule, which proposes results that may be withdrawn.
        grammar: the possible sentences, as for `GraphCompiler.from_grammar`.
        lm: a word n-gram, or the path of its ARPA file.
        open_vocabulary: whether to spell out-of-vocabulary words. By default they are spelled, in
            characters or word pieces, unless the n-gram is the compiler's `word_lm`.
        out_of_grammar: the prior probability of out-of-grammar speech. The default is the
            compiler's value if it has one, and otherwise that of the likeliest sentence. 0 disables
            rejection. If the compiler has a grammar without `out_of_grammar`, only clips without
            speech are rejected by default.
        frame_shift: seconds per frame. Without it, times are in frames.
        look_ahead: the delay from the end of a frame until its scores are available, in the same
            unit.
        commit: the joint posterior of a word and its predecessors at which the word becomes final.
            The search then prunes the alternatives. A word that is still uncertain 20 words later
            is committed regardless. Nothing is committed with None, or if the search can reject.
        beam: paths more than this many nats below the best are pruned. By default a grammar of up
            to 2,000 n-grams is not pruned, and otherwise the beam is 16.
        max_active: the maximum number of active states. By default 200 under a beam.
        threads: the number of CPU threads for batches, as for `LFMMILoss`.
    """

    def __init__(
        self,
        compiler: GraphCompiler,
        rule: ExitRule | None = PosteriorThreshold(),  # noqa: B008
        *,
        propose: ExitRule | None = None,
        grammar: GrammarSentences | None = None,
        lm: NgramLM | StrPath | None = None,
        open_vocabulary: bool | None = None,
        out_of_grammar: float | None = None,
        frame_shift: float | None = None,
        look_ahead: float = 0.0,
        commit: float | None = None,
        beam: float | None = None,
        max_active: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.threads = validate_threads(threads)
        options = SearchOptions(
            grammar=grammar,
            lm=lm,
            open_vocabulary=open_vocabulary,
            out_of_grammar=out_of_grammar,
            beam=beam,
            max_active=max_active,
            commit=commit,
        )
        self.rule, self.propose = (None if x is None else validate_rule(x) for x in (rule, propose))
        self.frame_shift = validate_frame_shift(frame_shift)
        self.look_ahead = validate_float("look_ahead", look_ahead, minimum=0, less_than=None)
        self.search_factory = SearchFactory(compiler, options)
        self.compiler = self.search_factory.compiler
        self._blank_check = BlankCheck(self.compiler)
        initial_trace = self.search_factory.create_search().process_scores(
            np.zeros((0, self.compiler.num_outputs))
        )
        # Raise now if a rule requires `frame_shift` and it is None.
        for configured_rule in self.rule, self.propose:
            compute_verdicts(configured_rule, initial_trace, self.frame_shift)

    def stream(self) -> ExitStream:
        """Create a stream for one utterance."""
        return ExitStream(self)

    def decide(
        self, scores: Tensor, lengths: Lengths, durations: Sequence[float] | None = None
    ) -> list[Decision]:
        """Return each utterance's final decision, with all its proposal events, as a stream would.

        Args:
            scores: (B, T, V) float, natural log; they need not be normalised.
            lengths: (B,) frame counts, in any order.
            durations: the duration of each clip. By default, the duration of its frames.
        """
        utterances = split_batch_scores(scores, lengths, self.compiler.num_outputs)
        self._blank_check(utterances)
        if durations is not None and len(durations) != len(utterances):
            raise LFMMIError(
                f"durations must have {len(utterances)} values: one per utterance. "
                f"Got {len(durations)}."
            )

        def decode_utterance(index: int) -> Decision:
            stream = self.stream()
            events = stream._process_frames(utterances[index]).events
            frames_duration = len(utterances[index]) * (self.frame_shift or 1)
            final_decision = stream.finish(
                frames_duration if durations is None else float(durations[index])
            )
            events = [
                event._replace(time=min(event.time, final_decision.time))
                for event in events + final_decision.events
            ]
            return replace(final_decision, events=events)

        return map_on_threads(
            decode_utterance, range(len(utterances)), get_thread_count(self.threads)
        )

    def traces(self, scores: Tensor, lengths: Lengths, *, with_prior: bool = False) -> list[Trace]:
        """Return each utterance's best hypotheses and confidences per frame, ignoring the rule.

        With `with_prior`, each trace starts with an extra entry that precedes the first frame.
        """

        def compute_trace(frames: np.ndarray) -> Trace:
            trace = self.search_factory.create_search().process_scores(
                self._apply_acoustic_scale(frames)
            )
            return trace if with_prior else trace.part(slice(1, None))

        utterances = split_batch_scores(scores, lengths, self.compiler.num_outputs)
        self._blank_check(utterances)
        return map_on_threads(compute_trace, utterances, get_thread_count(self.threads))

    def _apply_acoustic_scale(self, frames: np.ndarray) -> np.ndarray:
        return np.multiply(frames, self.compiler.acoustic_scale, dtype=np.float64)


class ExitStream:
    """An incremental decoder for one utterance. The result does not depend on the chunk sizes.

    `ExitDecoder.stream` creates it.

    >>> compiler = GraphCompiler.from_grammar(["go", "no"])
    >>> stream = ExitDecoder(compiler).stream()
    >>> for letter in "no":
    ...     chunk = torch.tensor([[9.0 * (unit == letter) for unit in compiler.outputs]])
    ...     partial = stream.feed(chunk)
    >>> stream.finish().text
    'no'

    Attributes:
        decision: the latest `Decision`.
    """

    def __init__(self, decoder: ExitDecoder) -> None:
        self._decoder, self._search = decoder, decoder.search_factory.create_search()
        self._trace = self._search.process_scores(np.zeros((0, decoder.compiler.num_outputs)))
        self._finished = False
        # The sentence id and the verdict of the active proposal.
        self._proposal_id, self._proposal_verdict = EMPTY_SENTENCE, WAIT
        self.decision = self._build_decision(0, PREDICTIVE, [])

    def feed(self, scores: Tensor | np.ndarray) -> Decision:
        """Process the next (frames, V) `scores`. After an exit, further scores are ignored."""
        if self._finished:
            raise LFMMIError(
                "Cannot call feed() after finish(): this stream is finished. Create a new one "
                "with decoder.stream()."
            )
        chunk = torch.tensor(scores) if isinstance(scores, np.ndarray) else scores
        return self._process_frames(
            validate_utterance_scores(chunk, self._decoder.compiler.num_outputs, "A chunk")
        )

    def _process_frames(self, frames: np.ndarray) -> Decision:
        """Process `frames` as `feed` does. They must already be validated."""
        decoder, events = self._decoder, []
        if self.decision.exited or not len(frames):
            self.decision = replace(self.decision, events=[])
            return self.decision
        for start in range(0, len(frames), _MAX_CHUNK_FRAMES):
            chunk = decoder._apply_acoustic_scale(frames[start : start + _MAX_CHUNK_FRAMES])
            self._trace = self._search.process_scores(chunk)
            verdicts = compute_verdicts(decoder.rule, self._trace, decoder.frame_shift)
            (fired,) = verdicts[1:].nonzero()
            end = fired[0] + 1 if fired.size else len(verdicts)
            events += self._update_proposals(end)
            if fired.size:
                return self._finalize_decision(end, verdicts[end], events, exited=True)
        self.decision = self._build_decision(-1, PREDICTIVE, events)
        return self.decision

    def finish(self, duration: float | None = None) -> Decision:
        """End the stream. Without an earlier exit, the result is the best hypothesis of `ended`.

        Args:
            duration: the clip's duration, which caps every reported time. By default, the duration
                of the frames, unless the stream has exited.
        """
        self._finished, decision = True, self.decision
        if duration is not None:
            validate_float("duration", duration, minimum=0)
        if decision.exited:
            time = decision.time if duration is None else min(decision.time, duration)
            self.decision = replace(decision, time=time, events=[])
            return self.decision
        time = decision.frames * (self._decoder.frame_shift or 1) if duration is None else duration
        decision = self._finalize_decision(-1, ENDED, [], exited=False)
        events = [event._replace(time=time) for event in decision.events]
        self.decision = replace(decision, time=time, events=events)
        return self.decision

    def _update_proposals(self, end: int) -> list[ProposalEvent]:
        """Update the active proposal over the latest trace's entries before `end`.

        Returns the events of the proposals that were made and withdrawn.
        """
        if self._decoder.propose is None:
            return []
        verdicts = compute_verdicts(self._decoder.propose, self._trace, self._decoder.frame_shift)
        verdicts[0] = self._proposal_verdict  # Entry 0 is the last entry of the previous trace.
        ids, active_verdicts = get_active_proposals(self._trace, verdicts)
        events = []
        for entry in (np.flatnonzero(np.diff(ids[:end])) + 1).tolist():
            for kind, sentence in ("withdrawn", ids[entry - 1]), ("made", ids[entry]):
                if sentence != EMPTY_SENTENCE:
                    words = self._search.sentences.get_words(sentence)
                    events.append(ProposalEvent(kind, words, self._compute_time(entry)))
        self._proposal_id, self._proposal_verdict = ids[end - 1], active_verdicts[end - 1]
        return events

    def _finalize_decision(
        self, entry: int, verdict: int, events: list[ProposalEvent], exited: bool
    ) -> Decision:
        """Build the final decision at `entry`, and confirm or withdraw the active proposal."""
        decision = self._build_decision(entry, verdict, events)
        if decision.proposal is not None:
            kind = "confirmed" if decision.proposal == decision.words else "withdrawn"
            events = [*events, ProposalEvent(kind, decision.proposal, decision.time)]
        self._proposal_id = EMPTY_SENTENCE
        self.decision = replace(decision, exited=exited, proposal=None, events=events)
        return self.decision

    def _build_decision(self, entry: int, verdict: int, events: list[ProposalEvent]) -> Decision:
        trace, sentences = self._trace, self._search.sentences
        hypothesis = trace.predictive if verdict == PREDICTIVE else trace.ended
        words = sentences.get_words(hypothesis.ids[entry])
        return Decision(
            words,
            float(hypothesis.confidence[entry]),
            committed=words[: trace.committed[entry]],
            exited=False,
            frames=int(trace.heard[entry]),
            time=self._compute_time(entry),
            proposal=None
            if self._proposal_id == EMPTY_SENTENCE
            else sentences.get_words(self._proposal_id),
            events=events,
        )

    def _compute_time(self, entry: int) -> float:
        decoder = self._decoder
        return int(self._trace.heard[entry]) * (decoder.frame_shift or 1) + decoder.look_ahead
