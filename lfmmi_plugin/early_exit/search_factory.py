"""Construction of searches from a compiler and `SearchOptions`, with defaults applied."""

import math
from functools import cached_property

import numpy as np

from ..graphs.compiler import GraphCompiler, validate_out_of_grammar
from ..language.grammar import compute_min_sentence_probability
from ..language.ngram import NgramLM
from ..language.vocabulary import (
    build_closed_vocabulary,
    build_word_loop_lm,
    find_shared_words,
    load_lm_for_lexicon,
)
from ..language.words import normalize_nfc
from ..utils.validation import LFMMIError
from .fingerprint import (
    FingerprintMatch,
    compute_digest,
    compute_format_2_checksum,
    compute_lm_checksum,
    quantize_scores,
)
from .options import SearchOptions
from .search.garbage_weights import (
    GARBAGE_ROW,
    PRE_SPEECH,
    add_overlap,
    build_competing_garbage,
    build_uniform_garbage,
)
from .search.overload import Overload
from .search.search_graph import SearchGraph, build_search_graph
from .search.states import PruningOptions
from .search.static_graph import advance_static_search, build_static_graph
from .search.streaming_search import OutputSymbols, StreamingSearch
from .search.top_hypotheses import advance_search

MAX_BEAM = 600.0  # Weights are float64 probabilities, which would underflow with a wider beam.

# Part of the fingerprint. Raise it if a change to the algorithm changes posteriors or exits.
_SEARCH_VERSION = 1

_MAX_UNPRUNED_NGRAMS = 2000  # about the number of words in the grammar's prefix tree
_DEFAULT_BEAM, _DEFAULT_MAX_ACTIVE = 16.0, 200
_MAX_TOKENS = 40  # tokens that may start in one frame, under a beam
_MAX_SEQUENCES, _MAX_SEQUENCES_WITHOUT_BEAM = 8, 256  # sequences per state
# A network trained against a grammar alone may give other token sequences any score, even on an
# in-grammar command. The garbage model then gets this prior, and only no speech is rejected.
_UNTRAINED_GARBAGE_PRIOR = 1e-6


class SearchFactory:
    """The graph, options and kernel that all streams of one `ExitDecoder` share.

    Attributes:
        compiler: the given compiler, or its copy with `options.grammar`.
        lm: the grammar or the word n-gram.
        is_grammar: whether `lm` is a grammar.
        pruning: the search's `PruningOptions`.
    """

    def __init__(self, compiler: GraphCompiler, options: SearchOptions) -> None:
        training_compiler = compiler
        if options.grammar is not None:
            compiler = compiler.with_grammar(options.grammar)
        lexicon, compiler_lm = compiler.lexicon, compiler.word_lm
        lm = (
            (compiler_lm or build_word_loop_lm(list(lexicon)))
            if options.lm is None
            else load_lm_for_lexicon(options.lm, lexicon)
        )
        self.compiler, self.lm = compiler, lm
        self.is_grammar = is_grammar = lm.is_grammar

        can_open, is_open = lexicon.written is not None and not is_grammar, options.open_vocabulary
        if is_open and not can_open:
            raise LFMMIError(
                "open_vocabulary=True requires an n-gram LM rather than a grammar, and "
                "tokens that are characters or word pieces, but "
                f"{'the LM is a grammar' if is_grammar else 'the lexicon has other tokens'}. "
                "Omit open_vocabulary."
            )
        if is_open is None:  # A network that was trained against a word LM spells only its words.
            is_open = can_open and lm is not training_compiler.word_lm
        words = (
            find_shared_words(lexicon, lm, "word")
            if is_open
            else build_closed_vocabulary(lexicon, lm)
        )
        self._words, self._options = words, options
        self._symbols = OutputSymbols(list(map(normalize_nfc, lm.words)), lexicon.written or [])

        self._graph, garbage_prior, can_reject = _build_graph_with_garbage(
            training_compiler, words, lm, bool(is_open), options.out_of_grammar
        )
        is_small = is_grammar and len(lm.trie.word) - len(lm.words) <= _MAX_UNPRUNED_NGRAMS
        beam = float(options.beam or (math.inf if is_small else _DEFAULT_BEAM))
        is_unpruned = beam == math.inf
        self.pruning = PruningOptions(
            min_mass_ratio=math.exp(-min(beam, MAX_BEAM)),
            max_active=int(options.max_active or (2**31 if is_unpruned else _DEFAULT_MAX_ACTIVE)),
            max_tokens=0 if is_unpruned else _MAX_TOKENS,
            # In a grammar, the history determines the entire word sequence.
            max_sequences=1
            if is_grammar
            else _MAX_SEQUENCES_WITHOUT_BEAM
            if is_unpruned
            else _MAX_SEQUENCES,
            # No word can be committed while later audio can still cause a rejection.
            commit_threshold=math.inf if can_reject else float(options.commit or math.inf),
            garbage_prior=garbage_prior,
            can_reject=can_reject,
        )
        is_static = is_grammar and is_unpruned and not options.max_active
        self._static_graph = build_static_graph(self._graph, self.pruning) if is_static else None
        self._advance_kernel = Overload(advance_static_search if is_static else advance_search)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that the posteriors depend on, with all defaults applied."""
        compiler, graph, pruning = self.compiler, self._graph, self.pruning
        spellings = graph.spellings
        words = np.array(self._symbols.words, object)[spellings["word"]]
        spelling_rows = zip(
            words.tolist(),
            map(np.ndarray.tolist, np.split(graph.tokens, spellings["token_offset"][1:])),
            spellings["boundary_type"].tolist(),
            quantize_scores(np.log(spellings["probability"])).tolist(),
            strict=True,
        )
        log_prior = math.log(pruning.garbage_prior) if pruning.garbage_prior else -math.inf
        return compute_digest(
            [
                _SEARCH_VERSION,
                (compiler.topology, graph.topology.unit_indices.tolist()),
                (graph.separator, graph.silence, graph.end_token),
                float(compiler.acoustic_scale),
                compute_lm_checksum(self.lm),
                graph.unknown_model.is_open and self._symbols.token_texts,
                tuple(pruning._replace(garbage_prior=quantize_scores([log_prior]).item())),
                [quantize_scores(graph.garbage[name]).tolist() for name in GARBAGE_ROW.names or ()],
                quantize_scores(graph.history_overlaps[:1]).tolist(),
                *sorted(spelling_rows),
            ]
        )

    def check_fingerprint(self, stored_fingerprint: str | int | None) -> FingerprintMatch:
        """Compare this search with the one that a callback's state identifies."""
        if isinstance(stored_fingerprint, str):
            is_equal = stored_fingerprint == self.fingerprint
            return FingerprintMatch.SAME if is_equal else FingerprintMatch.DIFFERENT
        checksum = compute_format_2_checksum(
            self._words, self.lm, self._options, is_unpruned=not self.pruning.max_tokens
        )
        is_possible = stored_fingerprint in (None, checksum)
        return FingerprintMatch.UNVERIFIED if is_possible else FingerprintMatch.DIFFERENT

    def create_search(self) -> StreamingSearch:
        """Create the search for one utterance."""
        return StreamingSearch(
            self._graph, self._symbols, self.pruning, self._static_graph, self._advance_kernel
        )


def _build_graph_with_garbage(
    compiler: GraphCompiler, words: list[str], lm: NgramLM, is_open: bool, prior: float | None
) -> tuple[SearchGraph, float, bool]:
    """Return the search graph, the garbage model's prior, and whether it can reject other speech.

    The garbage model depends on the denominator of `compiler`, which the network was trained
    against. `prior` is the option `out_of_grammar`.
    """
    table = compiler.token_table
    if prior is not None:
        validate_out_of_grammar(prior, lm)
    elif not lm.is_grammar:
        prior = 0.0
    elif compiler.out_of_grammar:
        prior = compiler.out_of_grammar
    can_reject = prior != 0
    if prior is None and compiler.word_lm and compiler.word_lm.is_grammar:
        prior, can_reject = _UNTRAINED_GARBAGE_PRIOR, False

    if prior is not None and (compiler.out_of_grammar or not can_reject):
        garbage = build_uniform_garbage(table)
        if not can_reject:
            garbage["can_be_result"] = (garbage["group"] == PRE_SPEECH) & (prior > 0)
        return build_search_graph(words, lm, table, is_open, garbage), float(prior), can_reject

    # By default the loop is as likely as the rarest sentence, which can then still be accepted.
    graph = build_search_graph(words, lm, table, is_open, build_competing_garbage(table))
    odds = compute_min_sentence_probability(lm) if prior is None else prior / (1 - prior)
    return add_overlap(graph, table), odds / (1 + odds), True
