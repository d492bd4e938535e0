"""The tokens of a compiler: the lexicon's tokens, silence and the end token."""

from __future__ import annotations

import numpy as np

from ..language.lexicon import Lexicon, Spelling
from ..language.words import BOS, EOS, is_word
from ..utils.validation import LFMMIError
from .arcs import Arcs
from .graph import Graph
from .topology import build_hmm_topology

END_TOKEN = "<eou>"
ABSENT_TOKEN = -2  # the id of the separator, silence or end token if the compiler has none

WeightedSpellings = dict[Spelling, float]  # the probability of each spelling


class TokenTable:
    """The token ids, and the rules for inserting separators, silence and the end token.

    Added tokens follow the lexicon's tokens, both in id and in unit index.

    Attributes:
        tokens: the names of the tokens that a token LM covers: all except the end token.
        separator: the id of the token between the words of a character lexicon, or `ABSENT_TOKEN`.
        silence: the id of the optional token before, between and after words, or `ABSENT_TOKEN`.
        end: the id of the token that ends every sentence, or `ABSENT_TOKEN`.
        hmm_topology: the HMM states and unit indices of the tokens.
        outputs: the unit name of each network output.
    """

    def __init__(
        self, lexicon: Lexicon, topology: str, silence: str | None, end_token: bool
    ) -> None:
        validate_lexicon(lexicon)
        reserved_units = BOS, EOS, END_TOKEN, lexicon.units[lexicon.blank]
        if silence is not None and (not is_word(silence) or silence in reserved_units):
            raise LFMMIError(
                "silence must be a non-reserved unit name without white space, such as "
                f"'SIL', not {silence!r}."
            )
        if not isinstance(end_token, bool):
            raise LFMMIError(f"end_token must be True or False, not {end_token!r}.")
        if end_token and END_TOKEN in lexicon.units:
            raise LFMMIError(
                f"end_token=True adds the unit {END_TOKEN}, so remove it from the lexicon's units."
            )
        self.lexicon = lexicon
        added_units = [] if silence is None or silence in lexicon.units else [silence]
        self.tokens = list(dict.fromkeys(lexicon.tokens + ([silence] if silence else [])))
        self.separator = ABSENT_TOKEN if lexicon.separator is None else lexicon.separator
        self.silence = self.tokens.index(silence) if silence else ABSENT_TOKEN
        if self.silence == self.separator:  # A separator is already allowed wherever silence is.
            self.silence = ABSENT_TOKEN
        self.end = len(self.tokens) if end_token else ABSENT_TOKEN
        end_units = [END_TOKEN] if end_token else []
        self.hmm_topology, self.outputs = build_hmm_topology(
            topology,
            lexicon.units + added_units + end_units,
            lexicon.blank,
            self.tokens + end_units,
        )

    def list_gap_spellings(self, max_separators: int) -> list[Spelling]:
        """Return the token sequences allowed between words, with up to `max_separators` in each."""
        runs = [
            (self.separator,) * n
            for n in range(1, max_separators + 1)
            if self.separator != ABSENT_TOKEN
        ]
        if self.silence == ABSENT_TOKEN:
            return runs
        return [*runs, *((*run, self.silence) for run in [(), *runs])]

    def strip_separator(self, spelling: Spelling) -> Spelling:
        """Return `spelling` without its trailing separator."""
        return spelling[:-1] if spelling[-1:] == (self.separator,) else spelling

    def add_optional_silence(self, spellings: WeightedSpellings) -> WeightedSpellings:
        """Return `spellings` with and without trailing silence, each at half the probability."""
        if self.silence == ABSENT_TOKEN:
            return spellings
        variants: WeightedSpellings = {}
        for spelling, probability in spellings.items():
            for variant in spelling, (*spelling, self.silence):
                variants[variant] = variants.get(variant, 0.0) + probability / 2
        return variants

    def compute_spelling_probabilities(self, word: str) -> WeightedSpellings:
        """Return P(spelling | word) for each spelling of `word`, without optional silence."""
        if len(spellings := self.lexicon.spellings(word)) == 1:
            return {spellings[0]: 1.0}
        weights = self.lexicon.probabilities(word)
        pairs = zip(spellings, weights, strict=True)
        return {spelling: p / sum(weights) for spelling, p in pairs if p}

    def append_end_token(self, token_graph: Graph) -> Graph:
        """Turn the final scores of `token_graph` into arcs to the end token, if there is one."""
        if self.end == ABSENT_TOKEN:
            return token_graph
        end_state = token_graph.num_states  # The indices of epsilon states increase by 1.
        src, dst, score = token_graph.arcs
        shifted_arcs = src + (src >= end_state), dst + (dst >= end_state), score
        return Graph(
            np.append(token_graph.units, np.int32(self.end)),
            Arcs.from_parts(shifted_arcs, (np.arange(end_state), end_state, token_graph.finals)),
            np.append(np.full(end_state, -np.inf), 0.0),
            None if token_graph.completions is None else np.append(token_graph.completions, 0.0),
            token_graph.num_junctions,
        )


def validate_lexicon(lexicon: object) -> Lexicon:
    """Return `lexicon`, or raise `LFMMIError` if it is not a `Lexicon`."""
    if not isinstance(lexicon, Lexicon):
        raise LFMMIError(
            f"lexicon must be a Lexicon, not {type(lexicon).__name__}. Use Lexicon(mapping) or "
            "Lexicon.from_file."
        )
    return lexicon
