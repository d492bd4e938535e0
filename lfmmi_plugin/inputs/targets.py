"""Transcripts as text, or as sequences of unit indices like the targets of torch's CTC loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..graphs.compiler import GraphCompiler
from ..language.lexicon import Spelling
from ..language.open_vocabulary import decode_token_text
from ..utils.validation import LFMMIError
from .scores import Lengths, format_utterance_name, require_texts

Texts = Sequence[str] | Sequence[Sequence[int]] | Sequence[Tensor] | Tensor | np.ndarray


class TranscriptTarget(NamedTuple):
    """One transcript."""

    text: str  # for unit indices of a phone lexicon, the phone names
    tokens: Spelling | None = None  # None unless the transcript was passed as unit indices


def read_targets(
    texts: Texts,
    lengths: Lengths | None,
    batch_size: int,
    compiler: GraphCompiler | None,
    ids: Sequence[str] | None,
) -> list[TranscriptTarget]:
    """Parse `texts` into `batch_size` transcripts. The other arguments are as for `LFMMILoss`."""
    rows: Any = texts.tolist() if isinstance(texts, Tensor | np.ndarray) else texts
    if lengths is not None:
        token_counts = lengths.tolist() if isinstance(lengths, Tensor) else lengths  # in one copy
        rows = _split_targets(rows, [int(length) for length in token_counts], batch_size)
    require_texts(rows, batch_size)
    unit_to_token: dict[int, int] = {}  # built for the first transcript of unit indices
    targets = []
    for row, target in enumerate(rows):
        try:
            if isinstance(target, str):
                targets.append(TranscriptTarget(target))
            else:
                unit_to_token = unit_to_token or _build_unit_to_token_map(compiler)
                targets.append(_parse_unit_indices(target, unit_to_token, compiler))
        except LFMMIError as error:
            raise LFMMIError(f"{format_utterance_name(ids, row)}: {error}") from None
    return targets


def _split_targets(rows: Any, lengths: list[int], batch_size: int) -> list[Any]:
    """Truncate padded `rows` to `lengths`, or split one concatenated row by `lengths`."""
    if len(lengths) != batch_size or min(lengths, default=0) < 0:
        raise LFMMIError(
            f"target_lengths must be {batch_size} counts of tokens: one per utterance. Got "
            f"{len(lengths)} counts, with a minimum of {min(lengths, default=0)}."
        )
    if all(isinstance(item, int) for item in rows) and len(rows) == sum(lengths):
        ends = np.cumsum(lengths).tolist()
        return [rows[end - length : end] for end, length in zip(ends, lengths, strict=True)]
    if len(rows) != batch_size or any(
        isinstance(row, str | int) or len(row) < n for row, n in zip(rows, lengths, strict=True)
    ):
        raise LFMMIError(
            "With target_lengths, texts must have a row of at least target_lengths[i] token "
            "indices for each utterance i, or be the concatenation of those indices. Got "
            f"{len(rows)} items for {batch_size} utterances with {sum(lengths)} tokens in total."
        )
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def _build_unit_to_token_map(compiler: GraphCompiler | None) -> dict[int, int]:
    if compiler is None:
        raise LFMMIError(
            "with numerators=, a transcript must be a string, not token indices. Pass "
            "texts as strings."
        )
    token_table = compiler.token_table
    unit_indices = token_table.hmm_topology.unit_indices[1 : 1 + len(token_table.tokens), 0]
    return {unit_index: token for token, unit_index in enumerate(unit_indices.tolist())}


def _parse_unit_indices(
    target: Any, unit_to_token: dict[int, int], compiler: GraphCompiler | None
) -> TranscriptTarget:
    assert compiler is not None
    index_array = np.asarray(target.cpu() if isinstance(target, Tensor) else target)
    if index_array.ndim != 1 or (index_array.size and index_array.dtype.kind not in "iu"):
        raise LFMMIError(
            f"a transcript must be a string or a list of token indices, not {target!r:.60}."
        )
    lexicon, unit_indices = compiler.lexicon, index_array.tolist()
    while unit_indices and (
        unit_indices[-1] < 0 or (compiler.has_blank and unit_indices[-1] == lexicon.blank)
    ):
        unit_indices.pop()  # padding
    for unit_index in unit_indices:
        if unit_index not in unit_to_token:
            is_in_range = 0 <= unit_index < compiler.num_outputs
            description = (
                f"the unit {compiler.outputs[unit_index]!r}" if is_in_range else "out of range"
            )
            raise LFMMIError(
                f"the target has the index {unit_index}, which is {description}. Omit blanks and "
                "sentence markers, and use the network's output indices."
            )
    tokens = tuple(map(unit_to_token.__getitem__, unit_indices))
    if lexicon.written is None:
        if compiler.word_lm is not None:
            raise LFMMIError(
                "phone indices do not determine the words that a word-level loss (word_lm) "
                "requires. Pass texts as strings."
            )
        return TranscriptTarget(
            " ".join(compiler.token_table.tokens[token] for token in tokens), tokens
        )
    token_texts = [*lexicon.written, " "]  # Silence may have been added to the lexicon's tokens.
    return TranscriptTarget(
        " ".join(decode_token_text("".join(token_texts[token] for token in tokens)).split()), tokens
    )
