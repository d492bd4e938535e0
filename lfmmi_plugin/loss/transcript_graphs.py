"""Building the per-utterance graphs of a batch: numerators, and the graphs of the CTC term."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..graphs.batch import GraphBatch, pack_graphs
from ..graphs.compiler import GraphCompiler
from ..graphs.numerator import TranscriptError
from ..graphs.token_numerators import encode_exact_tokens
from ..inputs.scores import format_utterance_name
from ..inputs.targets import TranscriptTarget
from ..language.lexicon import Spelling, UnspellableWordError
from ..utils.validation import LFMMIError
from .batch import Supervisions


def build_numerators(
    compiler: GraphCompiler, targets: Sequence[TranscriptTarget], ids: Sequence[str] | None
) -> tuple[GraphBatch, dict[int, str]]:
    """Return the numerator of each of `targets`, and the error of each unspellable one, by row.

    An unspellable transcript gets a numerator without a final state. Any other error is raised,
    and names the utterance by its id.
    """
    builder, graphs, transcripts = compiler.token_numerators, [], []

    def add_target(text: str, tokens: Spelling | None) -> None:
        if compiler.word_lm is not None:
            graphs.append(compiler.numerator(text))
        elif tokens is None:
            transcripts.append(builder.encode_text(text))
        else:
            transcripts.append(builder.encode_tokens(tokens))

    spelling_errors = {}
    for row, target in enumerate(targets):
        try:
            add_target(*target)
        except UnspellableWordError as error:
            spelling_errors[row] = str(error)
            add_target("", None)
        except LFMMIError as error:
            raise LFMMIError(f"{format_utterance_name(ids, row)}: {error}") from None
    try:
        batch = pack_graphs(graphs) if graphs else builder.build_frame_graphs(transcripts)
    except TranscriptError as error:
        raise LFMMIError(f"{format_utterance_name(ids, error.row)}: {error}") from None
    if spelling_errors:
        graphs = batch.unpack_graphs()
        for row in spelling_errors:
            finals = np.full(graphs[row].num_states, -np.inf)
            graphs[row] = replace(graphs[row], finals=finals, completions=finals)
        batch = pack_graphs(graphs)
    return batch, spelling_errors


def build_ctc_graphs(supervisions: Supervisions) -> GraphBatch:
    """Return the graphs of the CTC term: each transcript's paths, without LM weights."""
    compiler, targets = supervisions.compiler, supervisions.targets
    if compiler is None:
        return supervisions.numerators.remove_weights()
    targets = [
        TranscriptTarget("") if row in supervisions.spelling_errors else target
        for row, target in enumerate(targets)
    ]
    if compiler.word_lm is not None or not compiler.has_blank:
        return pack_graphs(
            [compiler.alignments(text if tokens is None else tokens) for text, tokens in targets]
        )
    if all(target.tokens is None for target in targets):
        return supervisions.numerators.remove_weights()
    builder = compiler.token_numerators
    transcripts = [  # Token ids allow no other spelling, as in torch's CTC loss.
        builder.encode_text(text) if tokens is None else encode_exact_tokens(tokens)
        for text, tokens in targets
    ]
    return builder.build_frame_graphs(transcripts).remove_weights()
