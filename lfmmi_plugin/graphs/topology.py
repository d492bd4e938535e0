"""HMM topologies, and the expansion of token graphs into frame graphs.

A topology is a small HMM without transition weights, which all tokens share. Its states are called
*HMM states*, to distinguish them from graph states. A token begins in HMM state 0, occupies one HMM
state per frame, and may end after any of them, so its minimum duration is one frame.

To add a topology, add an entry to `TOPOLOGIES`. The number of outputs, the graphs, decoding,
alignment and early exit are all derived from that entry. "chain" with a trailing blank would be:

    "chain_blank": (HmmState(0, (1, 2)), HmmState(1, (1, 2)), HmmState(None, (2,))),

The rest of the package relies on these invariants:

1. HMM state 0 has output 0, and no other HMM state has a transition to it.
2. Outputs are numbered consecutively from 0. Each adds one network output per unit.
3. At most one HMM state is the blank. Its only transition is a self-loop, and it has `can_repeat`.
   HMM state 0 has a transition to it, which also lets an utterance begin with blanks.
4. If HMM state 0 has both a self-loop and `can_repeat`, as in "hmm", a self-loop and a repeated
   token are indistinguishable. Such a topology has no other HMM state.

`tests/graphs/test_topologies.py` checks every entry against these invariants and against path
enumeration. Document a new entry in `docs/graphs.md` and in the docstrings of `GraphCompiler`. Two
tests in `tests/forward_backward/test_invariants.py` skip it until `oracles.py` and
`word_lm_cases.py` in `tests/helpers` support it. Checkpoints store only a topology's name, so never
change the definition of an existing name.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_allocating_helper, compile_function, compile_inline_helper
from ..utils.validation import LFMMIError
from .arcs import Arcs
from .batch import END_ARC, END_STATE, FIRST_ARC, FIRST_STATE, GraphBatch, slice_arcs
from .graph import Graph
from .repeats import block_repeated_tokens

NO_TOKEN = -1  # the token of a start state


class HmmState(NamedTuple):
    """One state of a token's HMM."""

    output: int | None  # which of the token's outputs scores the frame; None for the shared blank
    next_states: tuple[int, ...]  # the HMM states that the next frame may occupy
    can_repeat: bool = True  # whether the same token may begin again in the next frame


TOPOLOGIES = {
    # x x ... then any blanks. Another x may begin only after a blank.
    "ctc": (
        HmmState(output=0, next_states=(0, 1), can_repeat=False),
        HmmState(output=None, next_states=(1,)),
    ),
    # x x ...
    "hmm": (HmmState(output=0, next_states=(0,)),),
    # The first output once, then the second any number of times, as in Kaldi's chain models.
    "chain": (HmmState(output=0, next_states=(1,)), HmmState(output=1, next_states=(1,))),
}


class HmmTopology(NamedTuple):
    """A topology of P HMM states as arrays for compiled code, created by `build_hmm_topology`.

    Attributes:
        transitions: (P, P) bool, whether there is a transition from HMM state i to HMM state j.
        is_blank: (P,) bool, whether the HMM state emits the shared blank.
        can_repeat: (P,) bool, whether the same token may begin again directly after the HMM state.
        unit_indices: (1 + tokens, P) int32. `unit_indices[token + 1, hmm_state]` is the unit index
            that scores such a frame. Row 0 is for `NO_TOKEN`, whose only scored state is the blank.
    """

    transitions: np.ndarray
    is_blank: np.ndarray
    can_repeat: np.ndarray
    unit_indices: np.ndarray


def build_hmm_topology(
    topology: str, units: Sequence[str], blank: int, tokens: Sequence[str]
) -> tuple[HmmTopology, list[str]]:
    """Return the arrays of the named `topology`, and the unit name of each network output.

    `units` keep their order. Each gets as many network outputs as a token's HMM has, and the blank
    gets none if the topology has no blank state.

    >>> topology, outputs = build_hmm_topology("chain", ["<blk>", "a", "b"], 0, ["a", "b"])
    >>> outputs, topology.unit_indices[1:].tolist()
    (['a', 'a', 'b', 'b'], [[0, 1], [2, 3]])
    """
    if topology not in TOPOLOGIES:
        raise LFMMIError(f"topology must be one of {list(TOPOLOGIES)}, not {topology!r}.")
    hmm_states = TOPOLOGIES[topology]
    is_blank = np.array([hmm_state.output is None for hmm_state in hmm_states])
    outputs = np.array([hmm_state.output or 0 for hmm_state in hmm_states])
    output_counts = np.full(len(units), outputs.max() + 1)
    output_counts[blank] = is_blank.any()
    first_index = dict(zip(units, (np.cumsum(output_counts) - output_counts).tolist(), strict=True))
    token_indices = np.array([0, *(first_index[token] for token in tokens)])[:, None] + outputs
    hmm_topology = HmmTopology(
        transitions=np.array(
            [
                [j in hmm_state.next_states for j in range(len(hmm_states))]
                for hmm_state in hmm_states
            ]
        ),
        is_blank=is_blank,
        can_repeat=np.array([hmm_state.can_repeat for hmm_state in hmm_states]),
        unit_indices=np.where(is_blank, first_index[units[blank]], token_indices).astype(np.int32),
    )
    return hmm_topology, [
        unit
        for unit, output_count in zip(units, output_counts, strict=True)
        for _ in range(output_count)
    ]


@compile_inline_helper
def get_unit_index(topology: HmmTopology, token: int, hmm_state: int) -> int:
    """Return the unit index that scores a frame of `token` in `hmm_state`."""
    return topology.unit_indices[token + 1, hmm_state]


@compile_inline_helper
def can_transition(topology: HmmTopology, token: int, hmm_state: int, next_hmm_state: int) -> bool:
    """Return whether `hmm_state` leads to `next_hmm_state`. `NO_TOKEN` can only enter a blank."""
    return topology.transitions[hmm_state, next_hmm_state] and (
        token != NO_TOKEN or topology.is_blank[next_hmm_state]
    )


@compile_inline_helper
def can_start_token(topology: HmmTopology, token: int, hmm_state: int, next_token: int) -> bool:
    """Return whether `next_token` may begin directly after `token` in `hmm_state`."""
    return next_token != token or topology.can_repeat[hmm_state]


def expand_graph(
    token_graph: Graph, topology: HmmTopology, *, has_epsilon_repeats: bool = False
) -> Graph:
    """Expand `token_graph` into a frame graph. State `s` becomes the states `s * P + hmm_state`.

    In Kaldi's terms this is the composition with H. Each new state inherits the final score of `s`.

    Args:
        token_graph: the graph to expand.
        topology: the HMM topology, with P states.
        has_epsilon_repeats: whether an epsilon path can repeat the token of its source state.
            If the topology forbids that, `block_repeated_tokens` separates those paths.
    """
    arcs = token_graph.arcs
    epsilon_count = token_graph.num_junctions
    no_repeat_dst = token_graph.arcs.dst
    if has_epsilon_repeats and not topology.can_repeat.all():
        arcs, no_repeat_dst, epsilon_count = block_repeated_tokens(token_graph.simplified())
    bounds = np.array([[0, token_graph.num_states, 0, len(arcs.src)]])
    completions = np.empty(0) if token_graph.completions is None else token_graph.completions
    batch = GraphBatch(bounds, token_graph.units, arcs, token_graph.finals, completions)
    (graph,) = expand_batch(batch, topology, no_repeat_dst).unpack_graphs()
    return replace(graph, num_junctions=epsilon_count)


def expand_batch(
    token_graphs: GraphBatch, topology: HmmTopology, no_repeat_dst: np.ndarray | None = None
) -> GraphBatch:
    """Apply `expand_graph` to each of `token_graphs` in one compiled call.

    `no_repeat_dst` is each arc's destination from an HMM state without `can_repeat`. It defaults to
    `token_graphs.arcs.dst`.
    """
    no_repeat_dst = token_graphs.arcs.dst if no_repeat_dst is None else no_repeat_dst
    bounds, units, src, dst, score, finals, completions = _expand_batch(
        topology, token_graphs, no_repeat_dst
    )
    return GraphBatch(bounds, units, Arcs(src, dst, score), finals, completions)


@compile_function
def _expand_batch(
    topology: HmmTopology, token_graphs: GraphBatch, no_repeat_dst: np.ndarray
) -> tuple:
    """Return the arrays of the expanded `GraphBatch`."""
    num_hmm_states, bounds = len(topology.is_blank), np.empty(token_graphs.bounds.shape, np.int64)
    capacity = 0
    for row in range(len(bounds)):
        capacity += num_hmm_states * (
            token_graphs.bounds[row, END_ARC] - token_graphs.bounds[row, FIRST_ARC]
        )
        capacity += num_hmm_states**2 * (
            token_graphs.bounds[row, END_STATE] - token_graphs.bounds[row, FIRST_STATE]
        )
    arcs = Arcs(np.empty(capacity, np.int32), np.empty(capacity, np.int32), np.empty(capacity))
    units = np.empty(num_hmm_states * len(token_graphs.units), np.int32)
    finals = _repeat_scores(token_graphs.finals, num_hmm_states)
    arc_count = 0
    for row in range(len(bounds)):
        first_state = token_graphs.bounds[row, FIRST_STATE]
        end_state = token_graphs.bounds[row, END_STATE]
        first_arc, end_arc = token_graphs.bounds[row, FIRST_ARC], token_graphs.bounds[row, END_ARC]
        bounds[row, FIRST_STATE], bounds[row, END_STATE] = (
            num_hmm_states * first_state,
            num_hmm_states * end_state,
        )
        bounds[row, FIRST_ARC] = arc_count
        arc_count += _write_expanded_graph(
            topology,
            token_graphs.units[first_state:end_state],
            slice_arcs(token_graphs.arcs, first_arc, end_arc),
            no_repeat_dst[first_arc:end_arc],
            units[num_hmm_states * first_state :],
            slice_arcs(arcs, arc_count, capacity),
        )
        bounds[row, END_ARC] = arc_count
    src, dst, score = slice_arcs(arcs, 0, arc_count)
    return (
        bounds,
        units,
        src,
        dst,
        score,
        finals,
        _repeat_scores(token_graphs.completions, num_hmm_states),
    )


@compile_allocating_helper
def _repeat_scores(scores: np.ndarray, count: int) -> np.ndarray:
    """Return `np.repeat(scores, count)`, which Numba takes far longer to compile."""
    repeated = np.empty(count * len(scores))
    for offset in range(count):
        for index in range(len(scores)):
            repeated[index * count + offset] = scores[index]
    return repeated


@compile_inline_helper
def _write_expanded_graph(
    topology: HmmTopology,
    tokens: np.ndarray,
    arcs: Arcs,
    no_repeat_dst: np.ndarray,
    units: np.ndarray,
    expanded: Arcs,
) -> int:
    """Write one expanded graph's states to `units` and arcs to `expanded`. Return the arc count."""
    num_states, num_hmm_states = len(tokens), len(topology.is_blank)
    src, dst, score = expanded
    arc_count = 0

    # 1. Within a token: (state, i) -> (state, j) with score 0 for each transition of the topology.
    for state in range(num_states):
        for hmm_state in range(num_hmm_states):
            units[state * num_hmm_states + hmm_state] = get_unit_index(
                topology, tokens[state], hmm_state
            )
            for next_hmm_state in range(num_hmm_states):
                if can_transition(topology, tokens[state], hmm_state, next_hmm_state):
                    src[arc_count], dst[arc_count] = (
                        state * num_hmm_states + hmm_state,
                        state * num_hmm_states + next_hmm_state,
                    )
                    score[arc_count] = 0.0
                    arc_count += 1

    # 2. Between tokens: an arc p -> q leaves every HMM state of p, and enters HMM state 0 of q.
    #    Nodes from `num_states` upward are epsilon states, which are not expanded.
    shift = num_states * (num_hmm_states - 1)  # added to the index of each epsilon state
    for arc in range(len(arcs.src)):
        p = arcs.src[arc]
        for hmm_state in range(num_hmm_states if p < num_states else 1):
            q = arcs.dst[arc] if topology.can_repeat[hmm_state] else no_repeat_dst[arc]
            if (
                p >= num_states
                or q >= num_states
                or can_start_token(topology, tokens[p], hmm_state, tokens[q])
            ):
                src[arc_count] = p * num_hmm_states + hmm_state if p < num_states else p + shift
                dst[arc_count] = q * num_hmm_states if q < num_states else q + shift
                score[arc_count] = arcs.score[arc]
                arc_count += 1
    return arc_count
