"""The LF-MMI loss, and the transcript's posterior after every frame."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import checkpoint
from ..compat.model_parallel import enable_extra_state_loading
from ..compat.torch_internals import UpgradableModule, disable_compile
from ..forward_backward.api import validate_graphs
from ..forward_backward.backends import move_to_backend_device, require_backend
from ..forward_backward.total_scores import ALL_PATHS, GraphSet, PrecisionHint
from ..graphs.batch import pack_graphs
from ..graphs.compiler import GraphCompiler
from ..graphs.graph import Graph
from ..inputs.blank_check import BlankCheck
from ..inputs.devices import DeferredChecks, copy_to_device, get_result_device
from ..inputs.overflow import Overflow, OverflowHandler
from ..inputs.scores import Lengths, format_utterance_name, require_num_outputs, validate_lengths
from ..inputs.targets import Texts, read_targets
from ..utils.threads import validate_threads
from ..utils.validation import LFMMIError, validate_float, validate_frame_shift, validate_int
from . import extra_state, terms
from .batch import BackendOptions, LossBatch, Supervisions
from .result import NO_PREDICTIVE_MESSAGE, Curves, LFMMIResult
from .transcript_graphs import build_ctc_graphs, build_numerators

_REDUCTIONS = "none", "sum", "mean", "frame_mean"
_MAX_WARNED_UTTERANCES = 100  # Further infeasible utterances are only counted.
_UNSPELLABLE_KEY = "\0"  # in the set of warned utterances, for all those with unspellable words
_FLAT_START_BATCHES = 300  # of warm-up, without which a topology that has no blank collapses

Weights = Tensor | Sequence[float]


class _LossOutput(NamedTuple):
    """The results of `LFMMILoss._compute_loss`, on the backend's device."""

    loss: Tensor  # float64, reduced
    feasible: Tensor  # (B,) bool
    curves: Curves | Callable[[], Curves]


class LFMMILoss(UpgradableModule):
    """Exact lattice-free MMI.

    An utterance's loss is `-log_posterior + prefix_weight * mean(-predictive)`, plus the other
    terms that are turned on. `log_posterior` is the log probability of its transcript given all
    frames, and `predictive` is one of the `Curves`, which give such a value after every frame.
    Of all the options, only `acoustic_scale` changes the curves.

    Transcripts are normalised by `Lexicon.split`. An utterance whose transcript does not fit its
    frames, or has a word that the units cannot spell, adds nothing to the loss or to a mean.

    >>> compiler = GraphCompiler.from_texts(["turn on", "turn off"])
    >>> scores = torch.zeros(1, 20, compiler.num_outputs, requires_grad=True)
    >>> result = LFMMILoss(compiler)(scores, [20], ["turn on"])
    >>> result.loss.backward()
    >>> result.curves.predictive.shape
    torch.Size([1, 20])

    Args:
        compiler: builds the graphs, and is saved in the module's state dict. It may also be your
            own denominator, and each call then needs `numerators`.
        prefix_weight: the weight of the prefix loss, which rewards knowing the transcript early.
        ctc_weight: the weight of a CTC loss on the normalised scores, over all pronunciations.
        mmi_weight: the weight of `-log_posterior`. With 0, a plain CTC model still gets curves and
            decoding.
        l2_weight: the weight of half the summed squares of the scores.
        acoustic_scale: multiplies the scores. It is part of the model, so `self.compiler` carries
            it to decoders and exit rules. By default it is that of `compiler`.
        den_scale: the weight of the denominator's total in the MMI term.
        boost: added in training to the denominator's score of each unit, times the probability
            that the numerator's paths have another unit at that frame.
        ctc_warmup: the training batches over which the loss passes from plain CTC to its own terms.
            By default 0, or 300 under a topology without a blank, which needs it from a flat start.
        reduction: "none", "sum", "mean" over utterances, or "frame_mean": the sum over all frames.
        frame_shift: seconds per frame of the scores. Without it, callbacks give times in frames.
        backend: "cpu", "triton" or "k2". "auto" is Triton on an NVIDIA GPU, and otherwise the CPU.
        threads: how many CPU threads the loss and the callbacks' decoders use. By default as many
            as torch uses, or under torchrun and SLURM this rank's share of the cores.
    """

    # Whether the loss has run in training mode or been loaded from a checkpoint. Pickles of earlier
    # releases lack the instance attribute.
    has_trained = True

    def __init__(
        self,
        compiler: GraphCompiler | Graph,
        *,
        prefix_weight: float = 0.0,
        ctc_weight: float = 0.0,
        mmi_weight: float = 1.0,
        l2_weight: float = 0.0,
        acoustic_scale: float | None = None,
        den_scale: float = 1.0,
        boost: float = 0.0,
        ctc_warmup: int | None = None,
        reduction: str = "frame_mean",
        frame_shift: float | None = None,
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        super().__init__()
        enable_extra_state_loading(LFMMILoss)
        if not isinstance(compiler, GraphCompiler | Graph):
            raise LFMMIError(f"compiler must be a GraphCompiler, not {type(compiler).__name__}.")
        if reduction not in _REDUCTIONS:
            raise LFMMIError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}.")
        require_backend(backend)
        self.acoustic_scale: float = getattr(compiler, "acoustic_scale", 1.0)
        if acoustic_scale is not None:
            self.acoustic_scale = validate_float("acoustic_scale", acoustic_scale, greater_than=0)
            compiler = compiler if isinstance(compiler, Graph) else compiler.scaled(acoustic_scale)
        self._graph_source = compiler
        self.denominator = compiler if isinstance(compiler, Graph) else compiler.denominator
        self.prefix_weight = validate_float("prefix_weight", prefix_weight, minimum=0)
        if self.prefix_weight and not self.has_compiler:
            raise LFMMIError(
                f"prefix_weight must be 0, not {self.prefix_weight}. {NO_PREDICTIVE_MESSAGE}"
            )
        self.ctc_weight = validate_float("ctc_weight", ctc_weight, minimum=0)
        self.mmi_weight = validate_float("mmi_weight", mmi_weight, minimum=0)
        self.l2_weight = validate_float("l2_weight", l2_weight, minimum=0)
        self.den_scale = validate_float("den_scale", den_scale, minimum=0)
        self.boost = validate_float("boost", boost, minimum=0)
        self._warmup_is_default = ctc_warmup is None
        if ctc_warmup is None:
            needs_warmup = self.has_compiler and not self.compiler.has_blank
            ctc_warmup = _FLAT_START_BATCHES if needs_warmup else 0
        self.ctc_warmup = validate_int("ctc_warmup", ctc_warmup, minimum=0)
        self.reduction = reduction
        self.frame_shift = validate_frame_shift(frame_shift)
        self.backend = backend
        self.threads = validate_threads(threads)
        self.has_trained = False
        self._warmup_batch_count = 0  # It is not a buffer, which DDP would overwrite.
        self._initialize_helpers()

    def _initialize_helpers(self) -> None:
        """Create the state that no checkpoint needs."""
        self._warned_utterances: set[str] = set()
        self._overflow_handler, self._precision_hint = OverflowHandler(), PrecisionHint()
        self._blank_check = BlankCheck(self.compiler) if self.has_compiler else None

    @property
    def has_compiler(self) -> bool:
        """Whether the loss was given a `GraphCompiler`, rather than an imported denominator."""
        return isinstance(self._graph_source, GraphCompiler)

    @property
    def compiler(self) -> GraphCompiler:
        """The graph compiler. It carries the loss's `acoustic_scale` to decoders."""
        if isinstance(self._graph_source, Graph):
            raise LFMMIError(
                "This loss has an imported denominator, so it has no lexicon for spelling "
                "or decoding words. Pass numerators= in each call, and decode with the "
                "graph's own toolkit."
            )
        return self._graph_source

    # Not on `forward`: `torch.compile` would trace the callbacks' hooks, or drop them.
    @disable_compile
    def __call__(self, *args: Any, **kwargs: Any) -> LFMMIResult:
        return super().__call__(*args, **kwargs)

    def forward(
        self,
        scores: Tensor,
        lengths: Lengths,
        texts: Texts,
        *,
        target_lengths: Lengths | None = None,
        ids: Sequence[str] | None = None,
        weights: Weights | None = None,
        numerators: Sequence[Graph] | None = None,
    ) -> LFMMIResult:
        """Compute the loss and the curves.

        Args:
            scores: (B, T, V) float, natural log; they need not be normalised.
            lengths: (B,) frame counts after subsampling, in any order.
            texts: the transcripts, each a string with white space between words, or the unit
                indices of its tokens. Trailing blanks and negative indices are padding.
            target_lengths: (B,) the token counts, as in torch's CTC loss.
            ids: names for the utterances, used in messages and by the callbacks.
            weights: (B,) a factor for each utterance's loss. The divisor of a mean is unchanged.
            numerators: your own graphs for the transcripts, instead of the compiler's.
        """
        # 1. Build the graphs first, since a GPU may still be running the network.
        input_lengths = _validate_lengths_async(scores, lengths, ids)
        supervisions = self._build_supervisions(scores, texts, target_lengths, ids, numerators)
        ids, warmup_fraction = supervisions.ids, self._advance_warmup()

        # 2. Compute the loss as if the batch were valid, and synchronise once.
        checks = DeferredChecks()
        batch = self._create_batch(scores, input_lengths, supervisions, checks)
        output = self._compute_loss(batch, weights, warmup_fraction)
        host_lengths, is_feasible = checks.evaluate_checks(input_lengths, output.feasible)
        host_lengths = validate_lengths(scores, host_lengths, ids)

        # 3. After a failed check, repeat it with immediate checks and without overflowed rows.
        overflow, is_overflow = None, np.zeros(len(scores), bool)
        if checks.has_failed:
            overflow = self._overflow_handler.find_overflow(scores, host_lengths, ids)
            is_overflow = is_overflow if overflow is None else overflow.mask
            usable_lengths = torch.from_numpy(host_lengths * ~is_overflow)
            batch = self._create_batch(batch.scores, usable_lengths, supervisions)
            output = self._compute_loss(batch, weights, warmup_fraction)
            is_feasible = output.feasible.cpu().numpy()
        if overflow is None:
            self._overflow_handler.consecutive_count = 0

        # 4. Warn about a misplaced blank and about infeasible utterances.
        if self._blank_check is not None and supervisions.compiler is not None:
            rows = np.flatnonzero(~is_overflow).tolist()
            self._blank_check(batch.scores[row, : host_lengths[row]] for row in rows)
        result = self._create_result(scores, host_lengths, batch, output, overflow)
        infeasible_rows = np.flatnonzero((is_feasible == 0) & ~is_overflow).tolist()
        self._warn_infeasible(result, infeasible_rows, supervisions.spelling_errors)
        return result

    def _build_supervisions(
        self,
        scores: Tensor,
        texts: Texts,
        target_lengths: Lengths | None,
        ids: Sequence[str] | None,
        numerators: Sequence[Graph] | None,
    ) -> Supervisions:
        """Validate the transcripts, and build their numerators unless `numerators` are given."""
        names = None if ids is None else tuple(map(str, getattr(ids, "tolist", lambda: ids)()))
        compiler = self.compiler if self.has_compiler else None
        targets = read_targets(texts, target_lengths, len(scores), compiler, names)
        if numerators is not None:
            validate_graphs(scores, self.denominator, "denominator")
            graphs = pack_graphs(validate_graphs(scores, numerators, "numerators"))
            return Supervisions(targets, names, graphs, self.denominator, None, {})
        require_num_outputs(scores, self.compiler.num_outputs)
        graphs, spelling_errors = build_numerators(self.compiler, targets, names)
        return Supervisions(targets, names, graphs, self.denominator, compiler, spelling_errors)

    def _create_batch(
        self,
        scores: Tensor,
        lengths: Tensor,
        supervisions: Supervisions,
        deferred_checks: DeferredChecks | None = None,
    ) -> LossBatch:
        """Return the terms' inputs, with `scores` on the backend's device."""
        scores = move_to_backend_device(scores, self.backend)
        if lengths.device.type != "cpu":  # They are not validated yet, so keep them in bounds.
            lengths = lengths.clamp(0, scores.shape[1]).to(scores.device)
        options = BackendOptions(
            self.backend, self.acoustic_scale, self.threads, self._precision_hint
        )
        return LossBatch(scores, lengths, supervisions, options, deferred_checks)

    def _compute_loss(
        self, batch: LossBatch, weights: Weights | None, warmup_fraction: float
    ) -> _LossOutput:
        """Return `warmup_fraction` times the configured terms, plus the rest times plain CTC."""
        supervisions, boost = batch.supervisions, self.boost if self.training else 0.0
        ctc_weight = 1 - warmup_fraction + warmup_fraction * self.ctc_weight
        compiler = supervisions.compiler
        needs_priors = warmup_fraction < 1 and compiler is not None and not compiler.has_blank

        # 1. All graphs that read the same scores share one pass.
        graph_sets: dict[str, GraphSet] = {"numerator": supervisions.numerators}
        if not boost:
            graph_sets["denominator"] = supervisions.denominator
        if ctc_weight and not needs_priors:
            graph_sets |= {"ctc": build_ctc_graphs(supervisions), "all_paths": ALL_PATHS}
        scores = terms.cast_for_boosting(batch) if boost else batch.scores
        totals = batch.compute_totals(scores, **graph_sets)

        # 2. The MMI term, which also decides feasibility.
        if boost:
            mmi = terms.compute_boosted_mmi_term(batch, scores, totals["numerator"], boost)
        else:
            mmi = terms.compute_mmi_term(batch, totals["numerator"], totals["denominator"])
        objective, curves = mmi.log_posterior, mmi.curves
        feasible = objective > -math.inf
        frame_counts = copy_to_device(batch.lengths, feasible.device) * feasible
        if self.den_scale != 1:
            objective = objective + (1 - self.den_scale) * mmi.denominator_total
        losses = -warmup_fraction * self.mmi_weight * objective

        # 3. The optional terms.
        if self.prefix_weight:
            curves = curves() if callable(curves) else curves
            prefix = terms.compute_prefix_term(curves, frame_counts)
            losses = losses - warmup_fraction * self.prefix_weight * prefix
        if ctc_weight:
            if needs_priors:
                ctc = terms.compute_prior_normalized_ctc_term(batch, frame_counts)
            else:
                ctc = terms.compute_ctc_term(totals["ctc"], totals["all_paths"])
            # The CTC graph may need more frames than the numerator. The term is then omitted.
            losses = losses - ctc_weight * ctc.nan_to_num(neginf=0.0)
        if self.l2_weight:
            losses = losses + self.l2_weight * terms.compute_l2_term(batch.scores, frame_counts)

        losses = losses.where(feasible, losses.new_zeros(()))
        if weights is not None:
            losses = losses * _validate_weights(weights, losses, batch.deferred_checks)
        return _LossOutput(self._reduce_losses(losses, feasible, frame_counts), feasible, curves)

    def _create_result(
        self,
        scores: Tensor,
        lengths: np.ndarray,
        batch: LossBatch,
        output: _LossOutput,
        overflow: Overflow | None,
    ) -> LFMMIResult:
        """Return `output` on the device of `scores`, with a NaN loss after an `overflow`."""
        loss, targets = output.loss.float().to(scores.device), batch.supervisions.targets
        host_copy = None if batch.scores is scores else batch.scores.detach()
        scores = scores.detach()
        if overflow is not None:  # The NaN makes the `GradScaler` skip the step.
            loss = loss + (overflow.losses if self.reduction == "none" else overflow.losses.sum())
            mask = copy_to_device(overflow.mask, scores.device)[:, None, None]
            scores, host_copy = scores.masked_fill(mask, 0.0), None
        is_text = all(target.tokens is None for target in targets)
        return LFMMIResult(
            loss=loss,
            feasible=output.feasible.to(get_result_device(scores)),
            scores=scores,
            lengths=torch.from_numpy(lengths),
            texts=tuple(target.text for target in targets),
            ids=batch.supervisions.ids,
            has_words=is_text or self.compiler.lexicon.written is not None,
            _curves=output.curves,
            unspellable_rows=frozenset(batch.supervisions.spelling_errors),
            _compiler=self.compiler if self.has_compiler else None,
            _frame_shift=self.frame_shift,
            _host_copy=host_copy,
        )

    @disable_compile
    def occupancies(
        self,
        scores: Tensor,
        lengths: Lengths,
        texts: Texts,
        *,
        numerators: Sequence[Graph] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the posterior of each unit at each frame, in the numerator and the denominator.

        Both are (B, T, V) float64, and not differentiable. Their difference, times
        `acoustic_scale`, is the gradient of `log_posterior`.

        Args:
            scores: (B, T, V) float, natural log; they need not be normalised.
            lengths: (B,) frame counts after subsampling, in any order.
            texts: the transcripts, as for `forward`.
            numerators: your own graphs for the transcripts, instead of the compiler's.
        """
        host_lengths = torch.from_numpy(validate_lengths(scores, lengths))
        supervisions = self._build_supervisions(scores, texts, None, None, numerators)
        batch = self._create_batch(scores, host_lengths, supervisions)
        float64_scores, device = batch.scores.double(), get_result_device(scores)
        numerator, denominator = (
            batch.compute_occupancies(float64_scores, graphs).to(device)
            for graphs in (supervisions.numerators, supervisions.denominator)
        )
        return numerator, denominator

    def _advance_warmup(self) -> float:
        """Count a training batch, and return the fraction of the warm-up that preceded it."""
        self.has_trained |= self.training
        if not self.training or self._warmup_batch_count >= self.ctc_warmup:
            return 1.0
        self._warmup_batch_count += 1
        return (self._warmup_batch_count - 1) / self.ctc_warmup

    def _reduce_losses(self, losses: Tensor, feasible: Tensor, frame_counts: Tensor) -> Tensor:
        if self.reduction in ("none", "sum"):
            return losses if self.reduction == "none" else losses.sum()
        counts = feasible if self.reduction == "mean" else frame_counts
        return losses.sum() / counts.sum().clamp(min=1)

    def _warn_infeasible(
        self, result: LFMMIResult, rows: list[int], spelling_errors: Mapping[int, str]
    ) -> None:
        """Warn about the utterances `rows` of `result`, each once over all epochs.

        Only the first utterance with an unspellable word is named.
        """
        if spelling_errors and _UNSPELLABLE_KEY not in self._warned_utterances:
            self._warned_utterances.add(_UNSPELLABLE_KEY)
            row, error = next(iter(spelling_errors.items()))
            warnings.warn(
                "Left out of the loss, like every transcript with such a word: "
                f"{format_utterance_name(result.ids, row)}: {error}",
                stacklevel=2,
            )
        keys = result.texts if result.ids is None else result.ids
        new_rows = [
            row
            for row in rows
            if keys[row] not in self._warned_utterances and row not in spelling_errors
        ]
        if new_rows and len(self._warned_utterances) < _MAX_WARNED_UTTERANCES:
            self._warned_utterances.update(keys[row] for row in new_rows)
            descriptions = (
                f"{format_utterance_name(result.ids, row)} "
                f"({int(result.lengths[row])} frames for {result.texts[row]!r:.60})"
                for row in new_rows
            )
            warnings.warn(
                "Left out of the loss, because no path through the frames spells the transcript: "
                f"{'; '.join(descriptions)}. Either the utterance has fewer frames than its "
                "tokens require, or the scores, the LM or the grammar assign the transcript "
                "probability 0. In the first case, reduce the network's subsampling factor.",
                stacklevel=2,
            )

    def extra_repr(self) -> str:
        """Return the options, for printing the module."""
        names = "prefix_weight", "ctc_weight", "mmi_weight", "l2_weight", "acoustic_scale"
        options = *names, "den_scale", "boost", "ctc_warmup", "reduction", "frame_shift"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in options)

    def get_extra_state(self) -> Tensor:
        """Return the loss's entry in a state dict: its compiler and its warm-up batch count."""
        archive = checkpoint.pack_archive(self.compiler) if self.has_compiler else b""
        return extra_state.encode_entry(archive, self._warmup_batch_count)

    def set_extra_state(self, state: Tensor) -> None:
        """Resume the warm-up from the entry `state`, and refuse one that has other outputs."""
        archive, batch_count = checkpoint.read_entry(state)
        if archive and self.has_compiler:
            checkpoint.require_same_outputs(archive, self.compiler)
        self.has_trained |= bool(archive)
        self._warmup_batch_count = round(min(self.ctc_warmup, batch_count))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_source" in state:  # Release f38dc17 pickled it.
            self._graph_source, self._warmup_batch_count = state["_source"], state["_batches"]
            for name in "_source", "_batches", "_warned", "_overflows", "_habit":
                delattr(self, name)
            self._initialize_helpers()

    def _upgrade_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        # An old checkpoint may have no count. Its model is trained, so it skips a default warm-up.
        batch_count = self._warmup_batch_count
        checkpoint.upgrade_state_dict(
            state_dict, prefix, self.ctc_warmup if self._warmup_is_default else batch_count
        )
        # The entry is optional, so weights from before the loss was added still load strictly.
        entry = extra_state.encode_entry(b"", batch_count)
        state_dict.setdefault(prefix + checkpoint.EXTRA_STATE_KEY, entry)


def _validate_lengths_async(scores: Tensor, lengths: Lengths, ids: Sequence[str] | None) -> Tensor:
    """Return `lengths` as int64. On a GPU, only their shape and dtype are checked here."""
    is_on_device = isinstance(scores, Tensor) and scores.device.type != "cpu"
    if not is_on_device or not isinstance(lengths, Tensor) or lengths.device.type == "cpu":
        return torch.from_numpy(validate_lengths(scores, lengths, ids))
    validate_lengths(scores, torch.zeros_like(lengths, device="cpu"), ids)
    return lengths.to(scores.device).long()


def _validate_weights(
    weights: Weights, losses: Tensor, deferred_checks: DeferredChecks | None
) -> Tensor:
    """Return `weights` on the device of `losses` (B,), if they are finite and not negative."""
    array = weights if isinstance(weights, Tensor) else np.array(weights, float)
    if array.shape == losses.shape:
        tensor = copy_to_device(array, losses.device)
        is_invalid = ~((tensor >= 0) & (tensor < math.inf))
        if deferred_checks is not None:
            deferred_checks.add_check(is_invalid)
        if deferred_checks is not None or not is_invalid.any():
            return tensor
        actual = f"the value {tensor[is_invalid][0].item()}"
    else:
        actual = f"the shape {tuple(array.shape)}"
    raise LFMMIError(
        f"weights must be {len(losses)} finite numbers, none negative: one per utterance. Got "
        f"{actual}."
    )
