"""Word lattices as k2 Fsas.

As in icefall, an arc's `scores` is its total score, and `lm_scores` is the LM term of that total.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..utils.validation import LFMMIError
from .arcs import (
    FINAL_LABEL,
    Fsa,
    SymbolTable,
    load_k2,
    make_fsa,
    read_arcs,
    use_k2_settings,
    validate_single_fsa,
)


class WordArcs(NamedTuple):
    """Arcs with at most one word each, between the start, node 0, and the end, the last node."""

    src: np.ndarray
    dst: np.ndarray
    label: np.ndarray  # an index into `labels`
    am: np.ndarray
    lm: np.ndarray
    frames: np.ndarray  # 1 for an arc that consumes a frame, and otherwise 0
    num_nodes: int
    labels: tuple[str, ...]


@use_k2_settings()
def from_k2(
    fsa: Fsa,
    words: SymbolTable | Mapping[int, str] | None,
    normalize_word: Callable[[str], str],
    null_label: str,
) -> WordArcs:
    """Convert `fsa` to `WordArcs`. A multi-word arc becomes a chain with its scores on arc 0.

    Args:
        fsa: one Fsa.
        words: a map from word id to word. By default, the symbol table attached to `fsa`.
        normalize_word: the function that maps a word to its label.
        null_label: the label of an arc without a word.
    """
    fsa = validate_single_fsa(fsa)
    src, dst, token, total = read_arcs(fsa)
    am, lm = _split_scores(fsa, total)
    attribute_name = "aux_labels" if hasattr(fsa, "aux_labels") else "labels"
    words = getattr(fsa, f"{attribute_name}_sym", None) if words is None else words
    if words is None:
        raise LFMMIError(
            f"words is None, and fsa has no {attribute_name}_sym. Pass words, a map from "
            "word ids to words."
        )
    arc, word_ids = _read_word_ids(getattr(fsa, attribute_name))
    unique_ids, label = np.unique(word_ids, return_inverse=True)
    word_labels = [
        normalize_word(_look_up_symbol(words, i, str)) if i else null_label
        for i in unique_ids.tolist()
    ]
    # Two word ids may map to the same word.
    labels, label_indices = np.unique(word_labels, return_inverse=True)

    # A chain's inner nodes are numbered after its source, and before the next original node.
    is_first, is_last = np.diff(arc, prepend=-1) > 0, np.diff(arc, append=len(src)) > 0
    nodes = np.arange(fsa.shape[0])
    node_indices = nodes + np.searchsorted(src[arc][~is_first], nodes)
    inner_nodes = src[arc] + np.cumsum(~is_first)
    return WordArcs(
        src=np.where(is_first, node_indices[src[arc]], inner_nodes),
        dst=np.where(is_last, node_indices[dst[arc]], inner_nodes + 1),
        label=label_indices[label],
        am=np.where(is_first, am[arc], 0.0),
        lm=np.where(is_first, lm[arc], 0.0),
        frames=1.0 * (is_first & (token[arc] != FINAL_LABEL)),
        num_nodes=int(node_indices[-1]) + 1,
        labels=tuple(labels.tolist()),
    )


@use_k2_settings()
def to_k2(
    arcs: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    lm: np.ndarray,
    labels: tuple[str, ...],
    words: SymbolTable | Mapping[str, int] | None,
) -> Fsa:
    """Return an Fsa with `arcs` in their given order, followed by k2's final arc.

    Args:
        arcs: the sources, destinations, indices into `labels` or -1 for no word, and total scores.
        lm: the LM term of each score.
        labels: the words.
        words: a map from word to id. By default a symbol table is built and attached to the Fsa.
    """
    k2 = load_k2()
    src, dst, label, total = arcs
    used_labels = np.unique(label[label >= 0]).tolist()
    if words is None:
        words = k2.SymbolTable()
        for word in sorted(labels[i] for i in used_labels):
            words.add(word)
    word_ids = np.zeros(len(labels) + 1, np.int64)  # The last entry stays 0, for the index -1.
    for i in used_labels:
        word_ids[i] = _look_up_symbol(words, labels[i], int)
        if not 0 < word_ids[i] < 2**31:
            raise LFMMIError(
                f"words maps {labels[i]!r} to the id {word_ids[i]}. Word ids must be from 1 to "
                "2**31 - 1, because k2 reserves 0 for epsilon."
            )
    final_arc = dst.max(), dst.max() + 1, FINAL_LABEL, 0.0
    fsa = make_fsa(*map(np.append, (src, dst, word_ids[label], total), final_arc))
    fsa.aux_labels = fsa.labels.clone()
    fsa.lm_scores = torch.from_numpy(np.append(lm, 0.0)).float()
    if isinstance(words, k2.SymbolTable):
        fsa.labels_sym = fsa.aux_labels_sym = words
    return fsa


def _split_scores(fsa: Fsa, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `total` into acoustic and LM scores. An LM score of -inf leaves `total` as acoustic."""
    if not hasattr(fsa, "lm_scores"):
        return total, np.zeros_like(total)
    lm = fsa.lm_scores.detach().double().numpy()
    if not (lm < math.inf).all():
        raise LFMMIError(
            f"fsa.lm_scores contains NaN or +inf: arc {np.argmin(lm < math.inf)} has "
            f"{lm[np.argmin(lm < math.inf)]}. Use log probabilities."
        )
    return total - np.nan_to_num(lm, neginf=0.0), lm


def _read_word_ids(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's arc index and id in dense or ragged `labels`. An epsilon arc gets id 0."""
    if isinstance(labels, torch.Tensor):
        return np.arange(len(labels)), labels.numpy().clip(min=0)
    arcs, word_ids = labels.shape.row_ids(1).numpy(), labels.values.numpy()
    arcs, word_ids = arcs[word_ids > 0], word_ids[word_ids > 0]
    epsilon_arcs = np.setdiff1d(np.arange(labels.dim0), arcs)
    positions = np.searchsorted(arcs, epsilon_arcs)
    return np.insert(arcs, positions, epsilon_arcs), np.insert(word_ids, positions, 0)


def _look_up_symbol(words: Any, key: int | str, expected_type: type) -> Any:
    try:
        entry = words[key]
    except (LookupError, TypeError):
        entry = None
    if not isinstance(entry, str if expected_type is str else int | np.integer):
        direction = "ids to words" if expected_type is str else "words to ids"
        raise LFMMIError(
            f"words has no entry {key!r}. Pass a k2.SymbolTable, or a map of {direction}."
        )
    return entry
