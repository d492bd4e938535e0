"""The validated arguments of one call of the loss, and the forward-backward passes on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..forward_backward.api import compute_gradient
from ..forward_backward.backends import compute_total_scores
from ..forward_backward.total_scores import GraphSet, PrecisionHint, TotalScores
from ..graphs.batch import GraphBatch
from ..graphs.compiler import GraphCompiler
from ..graphs.graph import Graph
from ..inputs.devices import DeferredChecks
from ..inputs.targets import TranscriptTarget


class Supervisions(NamedTuple):
    """A batch's transcripts and graphs."""

    targets: Sequence[TranscriptTarget]
    ids: tuple[str, ...] | None
    numerators: GraphBatch
    denominator: Graph
    compiler: GraphCompiler | None  # None unless it built both the numerators and the denominator
    spelling_errors: Mapping[int, str]  # for each row whose transcript has an unspellable word


class BackendOptions(NamedTuple):
    """The loss's options for `compute_total_scores`."""

    backend: str
    acoustic_scale: float
    threads: int | None
    precision_hint: PrecisionHint


class LossBatch(NamedTuple):
    """The inputs of the loss's terms."""

    scores: Tensor  # (B, T, V) on the device on which the backend reads them
    lengths: Tensor  # (B,) int64 from 0 to T, on the CPU or on the device of `scores`
    supervisions: Supervisions
    options: BackendOptions
    deferred_checks: DeferredChecks | None = None  # Without it, each check raises at once.

    def compute_totals(self, scores: Tensor, **graph_sets: GraphSet) -> dict[str, TotalScores]:
        """Run `scores` through all `graph_sets` in one pass, and return the totals by name."""
        options, checks = self.options, self.deferred_checks
        totals = compute_total_scores(
            scores,
            self.lengths,
            list(graph_sets.values()),
            self.supervisions.ids,
            options.backend,
            scale=options.acoustic_scale,
            threads=options.threads,
            precision_hint=options.precision_hint,
            # Lazy curves are computed after the call, when no more checks can be deferred.
            deferred_checks=checks if checks is not None and checks.is_open else None,
        )
        return dict(zip(graph_sets, totals, strict=True))

    def compute_occupancies(self, scores: Tensor, graphs: GraphSet) -> Tensor:
        """Return (B, T, V) the posterior of each unit at each frame under `graphs`."""

        def compute_total(leaf: Tensor) -> Tensor:
            total = self.compute_totals(leaf, graphs=graphs)["graphs"].total
            return total / self.options.acoustic_scale

        return compute_gradient(compute_total, scores)
