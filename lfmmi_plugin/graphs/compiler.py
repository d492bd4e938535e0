"""Compilation of a lexicon and a language model into LF-MMI graphs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..files import StrPath
from ..language.grammar import build_grammar_lm
from ..language.lexicon import Lexicon, Spelling
from ..language.ngram import NgramLM
from ..language.vocabulary import build_word_loop_lm, load_lm_for_lexicon
from ..language.words import format_first_items, require_list
from ..utils.immutable import Immutable
from ..utils.validation import LFMMIError, validate_float
from .denominator import build_frame_denominator
from .graph import Graph
from .numerator import EncodedTranscript
from .separators import add_optional_separators
from .token_model import restrict_lm
from .token_numerators import TokenNumeratorBuilder, encode_exact_tokens
from .token_table import TokenTable
from .topology import expand_graph
from .transcripts import estimate_token_lm, estimate_word_lm, prepare_lexicon
from .word_model import WordModel
from .word_numerator import WordNumeratorBuilder

GrammarSentences = Iterable[str | Sequence[str]] | Mapping[str, float]

_MAX_CACHED_STATES = 500_000  # of word-level numerators, which take milliseconds to build


class GraphCompiler(Immutable):
    """A builder of the denominator graph, and of the numerator graph of any transcript.

    The denominator accepts all sentences, weighted by an n-gram LM, and is built once. A numerator
    contains the denominator's paths that spell one transcript.

    `from_texts`, `from_grammar` and `from_word_lm` are the usual ways to create a compiler. The
    constructor takes your own n-gram LM over units:

    >>> lexicon = Lexicon({"go": [["G", "OW"]], "no": [["N", "OW"]]})
    >>> token_lm = NgramLM.estimate([["G", "OW"], ["N", "OW"]], order=2)
    >>> GraphCompiler(lexicon, token_lm).outputs
    ['<blk>', 'G', 'N', 'OW']

    Args:
        lexicon: the spelling of each word in units.
        token_lm: an n-gram LM over those units, or the path of its ARPA file. Each history is
            renormalised over the lexicon's units and the sentence end.
        word_lm: an n-gram LM over words, instead of `token_lm`. See `from_word_lm`.
        topology: the HMM topology of a token: "ctc", "hmm" or "chain".
        silence: an optional unit before, between and after words. It is added if the lexicon
            lacks it.
        end_token: whether to add the unit `<eou>`, which ends every sentence. A network then
            learns to predict the end of an utterance.
        out_of_grammar: the garbage model's probability if `word_lm` is a grammar. See
            `from_grammar`.

    Attributes:
        lexicon: the lexicon. `from_texts` and `from_grammar` add the words that it spells by rule.
        token_lm: the n-gram LM over units, or None.
        word_lm: the n-gram LM over words, or None.
        acoustic_scale: the factor applied to the scores. `LFMMILoss` sets it on a copy.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        token_lm: NgramLM | StrPath | None = None,
        *,
        word_lm: NgramLM | StrPath | None = None,
        topology: str = "ctc",
        silence: str | None = None,
        end_token: bool = False,
        out_of_grammar: float = 0.0,
    ) -> None:
        self.token_table = TokenTable(lexicon, topology, silence, end_token)
        if (token_lm is None) == (word_lm is None):
            raise LFMMIError(
                "GraphCompiler requires either a token_lm or a word_lm, but received "
                f"{'neither' if token_lm is None else 'both'}."
            )
        self.lexicon, self.topology = lexicon, topology
        self.silence, self.end_token = silence, end_token
        self.acoustic_scale = 1.0
        self.token_lm = None if token_lm is None else NgramLM.load(token_lm)
        self.word_lm = None if word_lm is None else load_lm_for_lexicon(word_lm, lexicon)
        self.out_of_grammar = validate_out_of_grammar(out_of_grammar, self.word_lm)

        tokens = self.token_table.tokens
        required_tokens = lexicon.spoken | {silence}
        # `TokenNumeratorBuilder` needs a token LM even with a word LM, where it only enumerates a
        # text's token sequences. A uniform LM is used then, which is also the garbage model.
        model = restrict_lm(self.token_lm or build_word_loop_lm(tokens), tokens, required_tokens)
        self.token_denominator, log_mass = build_frame_denominator(model, self.token_table)
        order = self.token_lm.order if self.token_lm else 1
        self.token_numerators = TokenNumeratorBuilder(model, log_mass, self.token_table, order)
        self.word_model: WordModel | None = None
        if self.word_lm is not None:
            self.word_model = WordModel(self.word_lm, self.token_table)
            self._word_numerators = WordNumeratorBuilder(self.word_model, self.token_table)
        self._numerator_cache: dict[str, Graph] = {}  # word-level numerators, by text
        self._cached_state_count = 0

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        *,
        lexicon: Lexicon | None = None,
        level: str = "token",
        order: int = 2,
        max_ngrams: int | None = None,
        topology: str = "ctc",
        silence: str | None = None,
        end_token: bool = False,
    ) -> GraphCompiler:
        """Estimate the denominator's n-gram from training transcripts.

        >>> GraphCompiler.from_texts(["turn on", "turn off"]).outputs
        ['<blk>', '<space>', 'f', 'n', 'o', 'r', 't', 'u']

        Args:
            texts: the transcripts.
            lexicon: by default, the units are the characters of `texts`.
            level: whether the n-gram is over tokens or over words: "token" or "word".
            order: the n-gram order.
            max_ngrams: if set, prune the LM to this number of n-grams, excluding unigrams.
            topology: the HMM topology of a token: "ctc", "hmm" or "chain".
            silence: an optional unit before, between and after words.
            end_token: whether to add the unit `<eou>`, which ends every sentence.
        """
        texts, lexicon, silence = prepare_lexicon(texts, lexicon, silence)
        token_table = TokenTable(lexicon, topology, silence, end_token)
        if level not in ("token", "word"):
            raise LFMMIError(f"level must be 'token' or 'word', not {level!r}.")
        if level == "token":
            lm = estimate_token_lm(texts, token_table, order)
        else:
            lm = estimate_word_lm(texts, lexicon, order)
        if max_ngrams is not None:
            lm = lm.prune(max_ngrams)
        options: dict[str, Any] = {f"{level}_lm": lm}
        return cls(lexicon, topology=topology, silence=silence, end_token=end_token, **options)

    @classmethod
    def from_grammar(
        cls,
        sentences: GrammarSentences,
        *,
        lexicon: Lexicon | None = None,
        topology: str = "ctc",
        silence: str | None = None,
        end_token: bool = False,
        out_of_grammar: float = 0.0,
    ) -> GraphCompiler:
        """Create a compiler whose denominator accepts only `sentences`.

        >>> compiler = GraphCompiler.from_grammar({"turn on": 3, "turn off": 1})
        >>> round(compiler.word_lm.score(["turn", "on"]), 3)  # log 0.75
        -0.288

        Args:
            sentences: a list of equally likely sentences, in which duplicates are ignored, or a
                mapping from each sentence to its weight.
            lexicon: by default, the units are the characters of `sentences`.
            topology: the HMM topology of a token: "ctc", "hmm" or "chain".
            silence: an optional unit before, between and after words.
            end_token: whether to add the unit `<eou>`, which ends every sentence.
            out_of_grammar: the probability of the garbage model, a loop in which each token is
                equally likely. If it is positive, every transcript has a numerator.
        """
        require_list(sentences, "sentences", "strings")
        weights = sentences.values() if isinstance(sentences, Mapping) else None
        sentence_texts = (
            " ".join(sentence) if isinstance(sentence, list | tuple) else sentence
            for sentence in sentences
        )
        texts, lexicon, silence = prepare_lexicon(sentence_texts, lexicon, silence)
        grammar: dict[tuple[str, ...], float] = {}
        for text, weight in zip(texts, weights or [1.0] * len(texts), strict=True):
            words = lexicon.split(text)
            if oov_words := [word for word in words if not lexicon.spellings(word)]:
                raise LFMMIError(
                    f"sentences contains {text!r}, with words that are not in lexicon: "
                    f"{format_first_items(oov_words)}."
                )
            grammar[tuple(words)] = validate_float(
                f"The weight of {text!r}", weight, greater_than=0
            )
        return cls(
            lexicon,
            word_lm=build_grammar_lm(grammar),
            topology=topology,
            silence=silence,
            end_token=end_token,
            out_of_grammar=out_of_grammar,
        )

    @classmethod
    def from_word_lm(
        cls,
        lm: NgramLM | StrPath,
        *,
        lexicon: Lexicon,
        topology: str = "ctc",
        silence: str | None = None,
        end_token: bool = False,
    ) -> GraphCompiler:
        """Create a compiler whose denominator is the word n-gram `lm`, with exact back-off.

        >>> lexicon = Lexicon({"go": [["G", "OW"]], "no": [["N", "OW"]]})
        >>> lm = NgramLM.estimate([["go"], ["no", "go"]], order=2)
        >>> GraphCompiler.from_word_lm(lm, lexicon=lexicon, silence="SIL").outputs
        ['<blk>', 'G', 'N', 'OW', 'SIL']

        Args:
            lm: the n-gram LM, or the path of its ARPA file. Each history is renormalised over the
                words that the lexicon can spell, and the sentence end.
            lexicon: the spelling of each word in units.
            topology: the HMM topology of a token: "ctc", "hmm" or "chain".
            silence: an optional unit before, between and after words.
            end_token: whether to add the unit `<eou>`, which ends every sentence.
        """
        return cls(lexicon, word_lm=lm, topology=topology, silence=silence, end_token=end_token)

    @property
    def outputs(self) -> list[str]:
        """The unit name for each index on the last axis of the scores."""
        return self.token_table.outputs

    @property
    def num_outputs(self) -> int:
        """The number of scores that the network must output per frame."""
        return len(self.outputs)

    @property
    def has_blank(self) -> bool:
        """Whether the topology has a blank, as "ctc" does."""
        return bool(self.token_table.hmm_topology.is_blank.any())

    @cached_property
    def denominator(self) -> Graph:
        """The graph of all paths, weighted by the LM. All utterances share it."""
        if self.word_model is None:
            return self.token_denominator
        token_graph = add_optional_separators(
            self.token_table.append_end_token(self.word_model.build_token_graph()), self.token_table
        )
        graph = expand_graph(
            token_graph, self.token_table.hmm_topology, has_epsilon_repeats=True
        ).simplified()
        garbage_weight = self.out_of_grammar
        return graph.mixed(self.token_denominator, garbage_weight) if garbage_weight else graph

    def numerator(self, text: str) -> Graph:
        """Return the graph of the denominator's paths that spell `text`, in any pronunciation."""
        if self.word_model is None:
            return self._build_frame_graph(self.token_numerators.encode_text(text))
        if not isinstance(text, str) or (graph := self._numerator_cache.get(text)) is None:
            words = self.lexicon.known_words(text)
            token_graph = self._word_numerators(
                words, self.token_numerators.build_spelling_graph(words)
            )
            if self._cached_state_count > _MAX_CACHED_STATES:
                self._numerator_cache, self._cached_state_count = {}, 0
            graph = expand_graph(
                add_optional_separators(token_graph, self.token_table),
                self.token_table.hmm_topology,
            )
            if self.out_of_grammar:
                garbage_graph = self._build_frame_graph(self.token_numerators.encode_text(text))
                graph = graph.mixed(garbage_graph, self.out_of_grammar)
            self._numerator_cache[text] = graph
            self._cached_state_count += graph.num_states
        return graph

    def numerator_of_units(self, units: Sequence[str] | Sequence[int]) -> Graph:
        """Return the numerator of the exact sequence `units`, as names or lexicon indices."""
        if self.word_model is not None:
            raise LFMMIError(
                "numerator_of_units requires a token_lm, but this compiler has a word_lm. "
                "Use numerator(text)."
            )
        token_ids: dict[str | int, int] = {
            name: i for i, name in enumerate(self.token_table.tokens)
        }
        token_ids |= {
            i: token_ids[name] for i, name in enumerate(self.lexicon.units) if name in token_ids
        }
        unit_list = units.tolist() if hasattr(units, "tolist") else units
        if invalid_units := [unit for unit in unit_list if unit not in token_ids]:
            raise LFMMIError(
                f"units cannot contain {format_first_items(invalid_units)}. "
                "Use the lexicon's units, other than the blank."
            )
        return self._build_frame_graph(
            encode_exact_tokens(tuple(map(token_ids.__getitem__, unit_list)))
        )

    def numerator_of_tokens(self, tokens: Spelling) -> Graph:
        """Return the token-LM numerator of `tokens`, which are indices into `lexicon.tokens`.

        Unlike `numerator_of_units`, this accepts leading, repeated and missing final separators.
        """
        return self._build_frame_graph(self.token_numerators.encode_tokens(tokens))

    def alignments(self, target: str | Spelling) -> Graph:
        """Return the unweighted graph with each alignment of `target`, a text or tokens, once."""
        builder = self.token_numerators
        encoded = (
            builder.encode_text(target) if isinstance(target, str) else encode_exact_tokens(target)
        )
        graph = self._build_frame_graph(encoded)
        # With "hmm", a repeated separator and a separator's self-loop are parallel arcs.
        return (
            graph if self.has_blank else replace(graph, arcs=graph.arcs.merge_parallel_arcs())
        ).unweighted()

    def _build_frame_graph(self, transcript: EncodedTranscript) -> Graph:
        """Build the frame graph of `transcript`, weighted by the token LM."""
        return self.token_numerators.build_frame_graphs([transcript]).unpack_graphs()[0]

    def scaled(self, acoustic_scale: float) -> GraphCompiler:
        """Return a copy of the compiler for scores that are multiplied by `acoustic_scale`."""
        compiler = copy.copy(self)
        compiler.acoustic_scale = validate_float("acoustic_scale", acoustic_scale, greater_than=0)
        return compiler

    def with_word_lm(self, lm: NgramLM | StrPath) -> GraphCompiler:
        """Return a compiler for the word n-gram `lm`, with the same outputs and acoustic scale."""
        return self.from_word_lm(lm, **self._get_output_options()).scaled(self.acoustic_scale)

    def with_grammar(self, sentences: GrammarSentences) -> GraphCompiler:
        """Return a compiler for just `sentences`, with the same outputs and acoustic scale."""
        return self.from_grammar(sentences, **self._get_output_options()).scaled(
            self.acoustic_scale
        )

    def with_token_loop(self) -> GraphCompiler:
        """Return a compiler for a uniform token LM, with the same outputs and acoustic scale."""
        loop = build_word_loop_lm(self.token_table.tokens)
        return GraphCompiler(token_lm=loop, **self._get_output_options()).scaled(
            self.acoustic_scale
        )

    def _get_output_options(self) -> dict[str, Any]:
        """Return the constructor arguments that determine `outputs`."""
        names = "lexicon", "topology", "silence", "end_token"
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        lm = self.token_lm or f"word_lm={self.word_lm}"
        return f"GraphCompiler({self.lexicon}, {lm}, topology={self.topology!r})"


def validate_out_of_grammar(probability: float, lm: NgramLM | None) -> float:
    if validate_float("out_of_grammar", probability, minimum=0, less_than=0.5) and not (
        lm and lm.is_grammar
    ):
        raise LFMMIError(
            "out_of_grammar requires a grammar, because an n-gram LM accepts every "
            "sequence of its words. Use GraphCompiler.from_grammar, or set "
            f"out_of_grammar=0. Got out_of_grammar={probability}."
        )
    return float(probability)
