"""`prefix_scores` and `occupancies`: the forward-backward algorithm on user-supplied graphs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..compat.torch_internals import disable_compile
from ..graphs.batch import pack_graphs
from ..graphs.graph import Graph
from ..inputs.devices import copy_to_device, get_result_device
from ..inputs.scores import Lengths, format_utterance_name, validate_lengths
from ..utils.threads import validate_threads
from ..utils.validation import LFMMIError
from .backends import compute_total_scores, move_to_backend_device, require_backend
from .total_scores import ENDED, ONGOING


@dataclass(frozen=True, eq=False)
class PrefixScores:
    """The result of `prefix_scores`: the log of the summed weight of a graph's paths.

    All tensors are float64 and differentiable, and -inf with zero gradient where there is no path.
    Index `t` covers frames `0..t`. Indices past an utterance's length repeat its last value.

    >>> two_frames = Graph.from_arcs([(0, 1, 0, -1.0), (1, 2, 0, -2.0)], finals={2: -0.5})
    >>> result = prefix_scores(torch.zeros(1, 2, 1), [2], two_frames)
    >>> result.ended
    tensor([[   -inf, -3.5000]], dtype=torch.float64)
    >>> result.ongoing.round(decimals=4)
    tensor([[-1., -3.]], dtype=torch.float64)

    Attributes:
        total: (B,) over the accepted paths of the full utterance.
        ended: (B, T) over the paths that are accepted if the utterance ends after frame `t`.
        ongoing: (B, T) over all paths up to frame `t`, in final or non-final states.
    """

    total: Tensor
    ended: Tensor
    ongoing: Tensor


@disable_compile
def prefix_scores(
    scores: Tensor,
    lengths: Lengths,
    graphs: Graph | Sequence[Graph],
    *,
    backend: str = "auto",
    threads: int | None = None,
) -> PrefixScores:
    """Run the forward algorithm on `graphs`, and return the total scores after every frame.

    This graph accepts any string of the units 0 and 1, so the paths double with each frame:

    >>> graph = Graph.from_arcs([(0, 0, 0, 0.0), (0, 0, 1, 0.0)], finals={0: 0.0})
    >>> prefix_scores(torch.zeros(1, 3, 2), [3], graph).ended.exp()
    tensor([[2.0000, 4.0000, 8.0000]], dtype=torch.float64)

    Args:
        scores: (B, T, V) float, natural log; they need not be normalised.
        lengths: (B,) frame counts, in any order. Later frames are ignored.
        graphs: one graph that the batch shares, or one for each utterance.
        backend: "cpu", "triton" or "k2". "auto" is Triton on an NVIDIA GPU, and otherwise the CPU.
        threads: the number of CPU threads, as for `LFMMILoss`.
    """
    require_backend(backend)
    frame_counts = validate_lengths(scores, lengths)
    graph_list = validate_graphs(scores, graphs, "graphs")
    graph_set = graphs if isinstance(graphs, Graph) else pack_graphs(graph_list)
    backend_scores, threads = move_to_backend_device(scores, backend), validate_threads(threads)
    (result,) = compute_total_scores(
        backend_scores, frame_counts, [graph_set], None, backend, threads=threads
    )
    ended, ongoing = result.curves[ENDED], result.curves[ONGOING]

    # Without frames, the total is the start state's final score.
    empty_totals = copy_to_device(np.array([graph.finals[0] for graph in graph_list]), ended.device)
    total = torch.where(copy_to_device(frame_counts > 0, ended.device), result.total, empty_totals)
    return PrefixScores(*(x.to(get_result_device(scores)) for x in (total, ended, ongoing)))


def validate_graphs(scores: Tensor, graphs: Graph | Sequence[Graph], name: str) -> list[Graph]:
    """Return one graph per utterance, after checking that `scores` covers each graph's units."""
    graph_list = [graphs] * len(scores) if not isinstance(graphs, Iterable) else list(graphs)
    if len(graph_list) != len(scores) or not all(isinstance(graph, Graph) for graph in graph_list):
        raise LFMMIError(
            f"{name} must be one Graph, or a list of {len(scores)} Graphs: one per utterance. Got "
            f"{len(graph_list)} items of the types "
            f"{sorted({type(graph).__name__ for graph in graph_list})}."
        )
    for row, graph in enumerate(graph_list[:1] if isinstance(graphs, Graph) else graph_list):
        graph.validate()
        if graph.units.max() >= scores.shape[2]:
            raise LFMMIError(
                f"{format_utterance_name(None, row)}: its graph uses unit {graph.units.max()} but "
                f"scores has {scores.shape[2]} units per frame. Unit indices start at 0."
            )
    return graph_list


@disable_compile
def occupancies(
    scores: Tensor,
    lengths: Lengths,
    graphs: Graph | Sequence[Graph],
    *,
    backend: str = "auto",
    threads: int | None = None,
) -> Tensor:
    """Return the (B, T, V) float64 posterior of each unit at each frame, given all frames.

    A frame sums to 1, or to 0 in the padding and where no path is accepted. The result is the
    gradient of `prefix_scores(...).total`, and is not differentiable itself.

    >>> either_then_1 = Graph.from_arcs([(0, 1, 0, 0.0), (0, 1, 1, 0.0), (1, 2, 1, 0.0)], {2: 0.0})
    >>> occupancies(torch.zeros(1, 2, 2), [2], either_then_1)
    tensor([[[0.5000, 0.5000],
             [0.0000, 1.0000]]], dtype=torch.float64)

    Args:
        scores: (B, T, V) float, natural log; they need not be normalised.
        lengths: (B,) frame counts, in any order. Later frames are ignored.
        graphs: one graph that the batch shares, or one for each utterance.
        backend: "auto", "cpu", "triton" or "k2", as for `prefix_scores`.
        threads: the number of CPU threads, as for `LFMMILoss`.
    """
    require_backend(backend)
    frame_counts = validate_lengths(scores, lengths)

    def compute_total(leaf: Tensor) -> Tensor:
        return prefix_scores(leaf, frame_counts, graphs, backend=backend, threads=threads).total

    return compute_gradient(compute_total, move_to_backend_device(scores, backend).double()).to(
        get_result_device(scores)
    )


def compute_gradient(compute_total: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
    """Return the gradient of `compute_total(scores).sum()`, even where autograd is disabled."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = (scores.clone() if scores.is_inference() else scores).detach().requires_grad_()
        total = compute_total(leaf)
        return torch.autograd.grad(total, leaf, torch.ones_like(total))[0]
