"""The graph of a transcript's token sequences, weighted as in the denominator.

Different choices of pronunciation can spell the same token sequence, which must count once. So the
graph is determinised by the subset construction, and composed with the LM in the same pass.

The transcript is one int32 array, its *code*. For the words {a b, a} and {b} that is

    position   0  1  2                3  4            5  6            7
    code       a  b  END_OF_SPELLING  a  END_OF_WORD  b  END_OF_WORD  END_OF_WORD

A state is a pair (S, h). S is the set of positions that can follow a token prefix, and h is the LM
state after that prefix. Here the start state has S = {0, 3}, and `a` leads to {1, 5}.

    arc on x   (S, h) -> (the successors of the positions in S that hold x, h after x)
               with the weight P(x | h) / Z(h), where Z is the denominator's normaliser
    final      P(end | h) / Z(h), if S holds the last position
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..compat.jit import (
    compile_allocating_helper,
    compile_function,
    compile_inline_helper,
    compile_kernel,
)
from ..language.lexicon import Spelling
from ..language.trie import look_up_ngram
from ..utils.validation import LFMMIError
from .arcs import Arcs
from .batch import END_ARC, END_STATE, FIRST_ARC, FIRST_STATE, GraphBatch, slice_arcs
from .graph import Graph
from .token_model import TokenModel
from .token_table import ABSENT_TOKEN
from .topology import NO_TOKEN

MAX_SIZE = 20_000_000  # limits the arc count, and the total number of positions in all sets
MAX_STEPS = 1_000_000_000  # limits the number of positions and states that are examined

_END_OF_SPELLING, _END_OF_WORD = -1, -2
_END_OF_TRANSCRIPT = array("i", [_END_OF_WORD]).tobytes()
_ITEM_SIZE = len(_END_OF_TRANSCRIPT)
# The columns of `_SubsetWorkspace.states`. `_STATE_ID` is the state's index in the output graph.
_SET_START, _SET_END, _LM_STATE, _NEXT_IN_BUCKET, _STATE_ID = range(5)


class _SubsetWorkspace(NamedTuple):
    """The working memory of the subset construction."""

    code: np.ndarray
    sets: np.ndarray  # the positions of all sets, concatenated, and sorted within each set
    states: np.ndarray  # a row for each state, in the order of discovery
    buckets: np.ndarray  # for each position, a linked list of the states whose set begins with it
    step_count: np.ndarray  # (1,) the number of steps so far, limited by `MAX_STEPS`


def encode_word(spellings: Iterable[Spelling]) -> bytes:
    """Return the code of one word with the alternative `spellings`."""
    code = [symbol for spelling in spellings for symbol in (*spelling, _END_OF_SPELLING)]
    return array("i", [*code[:-1], _END_OF_WORD]).tobytes()


class EncodedTranscript(NamedTuple):
    """The input of the subset construction for one utterance."""

    words: list[bytes]  # results of `encode_word`
    optional_prefix: bytes = b""  # the code of an optional word before `words`
    # A token that may repeat indefinitely after its longest run in a spelling. That run must fill
    # the LM history, so that each further repeat is a self-loop.
    repeatable_token: int = ABSENT_TOKEN


class TranscriptError(LFMMIError):
    """The transcript at index `row` of a batch has no numerator."""

    row = 0


def build_numerators(
    transcripts: Sequence[EncodedTranscript], model: TokenModel, log_mass: np.ndarray
) -> GraphBatch:
    """Build the token graphs of all `transcripts` in one compiled call.

    Args:
        transcripts: one for each utterance.
        model: the token LM.
        log_mass: log Z(h) for each history h of `model`.
    """
    codes = [
        b"".join([transcript.optional_prefix, *transcript.words, _END_OF_TRANSCRIPT])
        for transcript in transcripts
    ]
    headers = [
        (
            len(code) // _ITEM_SIZE,
            len(transcript.optional_prefix) // _ITEM_SIZE,
            transcript.repeatable_token,
        )
        for code, transcript in zip(codes, transcripts, strict=True)
    ]
    failed_row, bounds, tokens, src, dst, score, finals, completions = _build_numerators(
        np.frombuffer(b"".join(codes), np.int32),
        np.array(headers, np.int64).reshape(-1, 3),
        model,
        log_mass,
        MAX_SIZE,
    )
    if failed_row >= 0:
        error = TranscriptError(
            "the transcript has too many pronunciation combinations: its graph exceeds the size "
            f"limit of {MAX_SIZE:,}. Split the utterance."
        )
        error.row = failed_row
        raise error
    return GraphBatch(bounds, tokens, Arcs(src, dst, score), finals, completions)


@compile_function
def _build_numerators(
    codes: np.ndarray, headers: np.ndarray, model: TokenModel, log_mass: np.ndarray, max_size: int
) -> tuple:
    """Return the first row that exceeds a limit or else -1, and the arrays of a `GraphBatch`.

    `headers` (B, 3) has each code's length, its first word's position, and its `repeatable_token`.
    """
    bounds = np.empty((len(headers), 4), np.int64)
    buffer_size = 2 * len(codes)
    tokens = np.empty(buffer_size, np.int32)
    finals = np.empty(buffer_size)
    completions = np.empty(buffer_size)
    src = np.empty(buffer_size, np.int32)
    dst = np.empty(buffer_size, np.int32)
    score = np.empty(buffer_size)
    failed_row, first_position, first_state, first_arc = -1, 0, 0, 0
    for row in range(len(headers)):
        code = codes[first_position : first_position + headers[row, 0]]
        first_position += len(code)

        # A graph's size is not known in advance, so retry with more capacity until it fits.
        capacity, state_count, arc_count = 2 * len(code), 0, 0
        while state_count == 0 and capacity <= max_size:
            if max(first_state, first_arc) + capacity > buffer_size:
                buffer_size = 2 * (buffer_size + capacity)
                tokens, finals = (
                    _resize_array(tokens, buffer_size),
                    _resize_array(finals, buffer_size),
                )
                completions, score = (
                    _resize_array(completions, buffer_size),
                    _resize_array(score, buffer_size),
                )
                src, dst = _resize_array(src, buffer_size), _resize_array(dst, buffer_size)
            state_count, arc_count = _determinize_transcript(
                code,
                headers[row, 1],
                headers[row, 2],
                model,
                log_mass,
                tokens[first_state : first_state + capacity],
                finals[first_state:],
                slice_arcs(Arcs(src, dst, score), first_arc, buffer_size),
            )
            capacity *= 4
        if state_count <= 0:
            failed_row = row
            break

        end_state, end_arc = first_state + state_count, first_arc + arc_count
        for state in range(first_state, end_state):
            completions[state] = finals[state]
        _accumulate_completions(
            slice_arcs(Arcs(src, dst, score), first_arc, end_arc), completions[first_state:]
        )
        bounds[row, FIRST_STATE], bounds[row, END_STATE] = first_state, end_state
        bounds[row, FIRST_ARC], bounds[row, END_ARC] = first_arc, end_arc
        first_state, first_arc = end_state, end_arc
    return (
        failed_row,
        bounds,
        tokens[:first_state],
        src[:first_arc],
        dst[:first_arc],
        score[:first_arc],
        finals[:first_state],
        completions[:first_state],
    )


@compile_allocating_helper
def _resize_array(array: np.ndarray, length: int) -> np.ndarray:
    """Copy `array` to the start of a new array of `length` items."""
    resized = np.empty(length, array.dtype)
    for index in range(len(array)):
        resized[index] = array[index]
    return resized


def build_graph_with_completions(tokens: np.ndarray, arcs: Arcs, finals: np.ndarray) -> Graph:
    """Build a `Graph`, computing each state's completion: the log mass of its paths to the end.

    `arcs` must be sorted by source, with a state's self-loop first. Other arcs must lead to
    higher-numbered states.
    """
    completions = finals.copy()
    _accumulate_completions(arcs, completions)
    return Graph(tokens, arcs, finals, completions)


@compile_allocating_helper
def _determinize_transcript(
    code: np.ndarray,
    first_word: int,
    repeatable_token: int,
    model: TokenModel,
    log_mass: np.ndarray,
    tokens: np.ndarray,
    finals: np.ndarray,
    arcs: Arcs,
) -> tuple[int, int]:
    """Fill `tokens`, `finals` and `arcs`, and return the state count and the arc count.

    Both counts are 0 if the arrays are too small, and -1 if the step count exceeds `MAX_STEPS`.

    A set's smallest position increases along every arc except a self-loop. So visiting the buckets
    in order numbers the states topologically, and a bucket is complete before it is visited.
    """
    trie, capacity, last_position = model.trie, len(tokens), len(code) - 1
    sets = np.empty(capacity + len(code), np.int64)
    states = np.empty((capacity, 5), np.int64)
    workspace = _SubsetWorkspace(
        code, sets, states, np.full(len(code), -1, np.int64), np.zeros(1, np.int64)
    )

    # 1. The start set has the first positions of the first word and of the optional prefix.
    sets_end = _add_word(workspace, 0, 0, 0)  # `sets[:sets_end]` is in use.
    if first_word:
        sets_end = _add_word(workspace, first_word, 0, sets_end)
    _add_state(workspace, 0, 0, sets_end, model.start)
    state_count, state_id, arc_count = 1, 0, 0

    for bucket in range(len(code)):
        state = workspace.buckets[bucket]
        while state >= 0:
            # 2. Assign the state its id, its token and its final score.
            start, end = states[state, _SET_START], states[state, _SET_END]
            history = states[state, _LM_STATE]
            states[state, _STATE_ID] = state_id
            tokens[state_id] = trie.word[history] if state_id else NO_TOKEN
            finals[state_id] = -np.inf
            if sets[end - 1] == last_position:
                finals[state_id] = look_up_ngram(trie, history, model.eos)[0] - log_mass[history]

            # 3. After the longest run of `repeatable_token`, further repeats are a self-loop.
            if tokens[state_id] == repeatable_token and not _has_token(
                workspace, start, end, repeatable_token
            ):
                score, node = look_up_ngram(trie, history, repeatable_token)
                if arc_count >= capacity:
                    return 0, 0
                if trie.state[node] == history and score > -np.inf:
                    arcs.src[arc_count], arcs.dst[arc_count] = state_id, state
                    arcs.score[arc_count] = score - log_mass[history]
                    arc_count += 1

            # 4. Add one arc per distinct token. The successor set is written at `sets_end`, and is
            #    retained only if the destination state is new.
            for i in range(start, end):
                if workspace.step_count[0] > MAX_STEPS:
                    return -1, -1
                token = code[sets[i]]
                if sets[i] == last_position or _has_token(workspace, start, i, token):
                    continue
                score, node = look_up_ngram(trie, history, token)
                if score == -np.inf:
                    continue
                if max(sets_end, arc_count, state_count) >= capacity:
                    return 0, 0
                new_end = _write_successor_set(workspace, i, end, sets_end)
                next_state = _find_state(workspace, sets_end, new_end, trie.state[node])
                if next_state < 0:
                    next_state = state_count
                    _add_state(workspace, next_state, sets_end, new_end, trie.state[node])
                    state_count, sets_end = state_count + 1, new_end
                arcs.src[arc_count], arcs.dst[arc_count] = state_id, next_state
                arcs.score[arc_count] = score - log_mass[history]
                arc_count += 1
            state_id += 1
            state = states[state, _NEXT_IN_BUCKET]

    # 5. Convert the destinations from row indices of `states` to state ids.
    for arc in range(arc_count):
        arcs.dst[arc] = states[arcs.dst[arc], _STATE_ID]
    return state_count, arc_count


@compile_inline_helper
def _has_token(workspace: _SubsetWorkspace, start: int, end: int, token: int) -> bool:
    """Return whether `code` has `token` at one of the positions `sets[start:end]`."""
    while start < end and workspace.code[workspace.sets[start]] != token:
        start += 1
        workspace.step_count[0] += 1
    return start < end


@compile_inline_helper
def _write_successor_set(workspace: _SubsetWorkspace, start: int, end: int, new_start: int) -> int:
    """Write the successor set of the token at `sets[start]` at `new_start`, and return its end."""
    code, sets = workspace.code, workspace.sets
    new_end = new_start
    workspace.step_count[0] += end - start
    for i in range(start, end):
        if code[sets[i]] != code[sets[start]]:
            continue
        position = sets[i] + 1
        if code[position] >= 0:
            new_end = _add_position(workspace, position, new_start, new_end)
        else:  # The spelling has ended, so continue with the next word.
            while code[position] != _END_OF_WORD:
                position += 1
            new_end = _add_word(workspace, position + 1, new_start, new_end)
            workspace.step_count[0] += position - sets[i]
    return new_end


@compile_inline_helper
def _add_word(workspace: _SubsetWorkspace, position: int, start: int, end: int) -> int:
    """Add to `sets[start:end]` the first position of each spelling of the word at `position`."""
    end = _add_position(workspace, position, start, end)
    while workspace.code[position] != _END_OF_WORD:
        position += 1
        workspace.step_count[0] += 1
        if workspace.code[position - 1] == _END_OF_SPELLING:
            end = _add_position(workspace, position, start, end)
    return end


@compile_inline_helper
def _add_position(workspace: _SubsetWorkspace, position: int, start: int, end: int) -> int:
    """Insert `position` into the sorted set `sets[start:end]`, and return the set's new end."""
    sets, index = workspace.sets, end
    while index > start and sets[index - 1] > position:
        index -= 1
    workspace.step_count[0] += end - index
    if index > start and sets[index - 1] == position:
        return end
    for i in range(end, index, -1):
        sets[i] = sets[i - 1]
    sets[index] = position
    return end + 1


@compile_inline_helper
def _find_state(workspace: _SubsetWorkspace, start: int, end: int, history: int) -> int:
    """Return the state with the positions `sets[start:end]` and the LM state `history`, or -1."""
    sets, states = workspace.sets, workspace.states
    state = workspace.buckets[sets[start]]
    while state >= 0:
        other_start, other_end = states[state, _SET_START], states[state, _SET_END]
        is_equal = states[state, _LM_STATE] == history and other_end - other_start == end - start
        workspace.step_count[0] += end - start if is_equal else 1
        for i in range(end - start if is_equal else 0):
            is_equal = is_equal and sets[other_start + i] == sets[start + i]
        if is_equal:
            break
        state = states[state, _NEXT_IN_BUCKET]
    return state


@compile_inline_helper
def _add_state(workspace: _SubsetWorkspace, state: int, start: int, end: int, history: int) -> None:
    """Initialise row `state` of `workspace.states`, and insert it at the head of its bucket."""
    workspace.states[state, _SET_START], workspace.states[state, _SET_END] = start, end
    workspace.states[state, _LM_STATE] = history
    workspace.states[state, _NEXT_IN_BUCKET] = workspace.buckets[workspace.sets[start]]
    workspace.buckets[workspace.sets[start]] = state


@compile_kernel
def _accumulate_completions(arcs: Arcs, mass: np.ndarray) -> None:
    """Convert the final scores in `mass` to completions c, in place.

    c(s) = final(s) + sum over arcs s -> d of w(s, d) c(d)
    """
    for arc in range(len(arcs.src) - 1, -1, -1):
        src = arcs.src[arc]
        if arcs.dst[arc] != src:
            term = arcs.score[arc] + mass[arcs.dst[arc]]
            mass[src] = term if mass[src] == -np.inf else np.logaddexp(mass[src], term)
        elif mass[src] > -np.inf:  # A self-loop of weight w multiplies by 1 + w + w^2 + ...
            mass[src] -= np.log(-np.expm1(arcs.score[arc]))
