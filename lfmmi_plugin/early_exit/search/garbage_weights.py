"""The weights of the garbage model, which stands for other speech and for no speech.

It is a token loop whose states are *rows*. Row 0 is for `NO_TOKEN`, and row `1 + token` for a token
or the end token. The *fillers*, the separator and silence, have a second row each at the end, for
the paths on which no speech has begun. Those rows and row 0 form the group `PRE_SPEECH`.

A network that was not trained against the loop needs a stronger competitor, the *competing* model:

- Fillers and no speech are free, as in the grammar, and a first token is cheap. Each further token
  costs `TOKEN_COST`, so a long sentence may have more recognition errors than a short one.
- Real speech starts like a sentence of the grammar far more often than a loop predicts. So under
  `predictive`, each path of the grammar also counts as other speech, at `LETTER_COST` per letter
  that it has spelled. That is the *overlap*. A loop with so low a cost would gain from every
  spurious token in the scores.
"""

import math

import numpy as np

from ...graphs.token_table import ABSENT_TOKEN, TokenTable
from ...graphs.topology import NO_TOKEN
from ...language.trie import compute_parent_nodes, sum_over_ancestors
from .search_graph import SearchGraph

PRE_SPEECH, SPEECH = range(2)
GARBAGE_ROW = np.dtype(
    [
        ("entry_weights", np.float64, 2),  # of the arcs into this row, from each group
        ("end_weight", np.float64),
        ("token", np.int32),
        ("group", np.int32),
        ("is_filler", np.bool_),
        ("can_repeat", np.bool_),  # False forbids the repeats that the topology allows
        ("can_be_result", np.bool_),  # whether the row's posterior counts towards a rejection
    ],
    align=True,
)

# In nats, chosen on the tuning speakers of `benchmarks/wake_phrases.py`.
LETTER_COST, TOKEN_COST = 0.6, 3.25


def build_uniform_garbage(token_table: TokenTable) -> np.ndarray:
    """Build the loss's garbage model, in which all tokens and the end are equally likely."""
    probability = 1 / (len(token_table.tokens) + 1)
    weights = np.full(len(token_table.tokens), probability)
    return _build_rows(token_table, weights, weights, probability)


def build_competing_garbage(token_table: TokenTable) -> np.ndarray:
    """Build the loop of the competing model. `add_overlap` adds its other part."""
    letter_costs = _compute_letter_costs(token_table)
    later_weights = np.where(letter_costs > 0, math.exp(-TOKEN_COST), 1.0)
    rows = _build_rows(token_table, np.exp(-letter_costs), later_weights, 1.0)
    # Where a repeated token has the frames of a self-loop, both would count the same path.
    topology = token_table.hmm_topology
    rows["can_repeat"] = not (topology.transitions[0, 0] and topology.can_repeat[0])
    return rows


def add_overlap(graph: SearchGraph, token_table: TokenTable) -> SearchGraph:
    """Return the grammar's `graph` with an overlap that has weight 1 before the first letter.

    A completed word counts the letters of its shortest spelling.
    """
    spellings, prefixes, trie = graph.spellings, graph.prefixes, graph.lm.scorer.trie
    cumulative_costs = np.r_[0.0, _compute_letter_costs(token_table)[graph.tokens].cumsum()]
    offsets = np.r_[spellings["token_offset"], len(graph.tokens)]
    starts = offsets[prefixes["first_rank"]]
    prefix_costs = cumulative_costs[starts + prefixes["depth"]] - cumulative_costs[starts]

    word_costs = np.full(trie.word.max() + 1, np.inf)
    np.minimum.at(word_costs, spellings["word"], np.diff(cumulative_costs[offsets]))
    history_count = len(graph.lm.histories)
    # A history's cost is the sum over its ancestors. `<s>` has no spelling.
    history_costs = np.r_[0.0, np.nan_to_num(word_costs[trie.word[1:history_count]], posinf=0)]
    history_costs = sum_over_ancestors(compute_parent_nodes(trie)[:history_count], history_costs)
    return graph._replace(
        history_overlaps=np.exp(-history_costs), prefix_overlaps=np.exp(-prefix_costs)
    )


def _compute_letter_costs(token_table: TokenTable) -> np.ndarray:
    """Return the cost of the letters of each token. A phone has one letter, and a filler none."""
    texts = token_table.lexicon.written or []
    letter_counts = np.ones(len(token_table.tokens))
    # In UTF-8 a character for a whole syllable, as in Chinese, has the length of three letters.
    letter_counts[: len(texts)] = [
        max(len(text.strip().encode(errors="surrogateescape")), 1) for text in texts
    ]
    letter_counts[_list_fillers(token_table)] = 0
    return np.minimum(LETTER_COST * letter_counts, TOKEN_COST)


def _list_fillers(token_table: TokenTable) -> list[int]:
    return [x for x in (token_table.separator, token_table.silence) if x != ABSENT_TOKEN]


def _build_rows(
    token_table: TokenTable, first_weights: np.ndarray, later_weights: np.ndarray, end_weight: float
) -> np.ndarray:
    """Build the `GARBAGE_ROW`s from each token's weight before any speech, and after some."""
    fillers, has_end_token = _list_fillers(token_table), token_table.end != ABSENT_TOKEN
    tokens = [NO_TOKEN, *range(len(first_weights) + has_end_token), *fillers]
    rows = np.zeros(len(tokens), GARBAGE_ROW)
    rows["token"], rows["can_repeat"], rows["can_be_result"] = tokens, True, True
    rows["is_filler"] = np.isin(tokens, [NO_TOKEN, token_table.end, *fillers])

    token_rows, leading_rows = rows[1 : 1 + len(first_weights)], rows[len(rows) - len(fillers) :]
    token_rows["group"] = SPEECH
    token_rows["entry_weights"] = np.c_[first_weights * ~token_rows["is_filler"], later_weights]
    leading_rows["entry_weights"][:, PRE_SPEECH] = first_weights[fillers]
    if has_end_token:
        end_row = rows[1 + token_table.end]
        end_row["group"], end_row["entry_weights"], end_row["end_weight"] = SPEECH, end_weight, 1.0
    else:
        rows["end_weight"] = end_weight
    return rows
