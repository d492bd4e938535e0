"""The beam search decoder, from network scores to word lattices and best paths."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

from ..alignment.hypothesis import Hypothesis
from ..files import StrPath
from ..graphs.compiler import GraphCompiler
from ..inputs.blank_check import BlankCheck
from ..inputs.scores import Lengths, split_batch_scores
from ..language.ngram import NgramLM
from ..utils.threads import get_thread_count, map_on_threads, validate_threads
from ..utils.validation import validate_float, validate_frame_shift, validate_int
from .lattice.confidence import CONFIDENCE_BEAM, Calibration, validate_calibration
from .lattice.lattice import Lattice
from .lattice.table import Scales
from .search.acoustic_costs import AcousticCostModel
from .search.beam import run_beam_search
from .search.hotwords import HotwordAutomaton, Hotwords, build_hotword_automaton, parse_hotwords
from .search.lattice_builder import LatticeOutputOptions, build_lattice
from .search.search_config import SearchConfig
from .search.search_space import SearchSpace

_DEFAULT_BEAM, _DEFAULT_MAX_ACTIVE = 20.0, 2000
# With OOV spelling, some path always matches the network's output, so tighter limits suffice.
_OPEN_VOCABULARY_BEAM, _OPEN_VOCABULARY_MAX_ACTIVE = 12.0, 200
# A word loop models only which words exist. At scale 1 it overrides correct outputs too often.
_WORD_LOOP_LM_SCALE = 0.3
# The scores of a CTC-trained network include an implicit LM. See benchmarks/lm_scale.py.
_CTC_LM_SCALE = 0.3
_UNLIMITED_MAX_ACTIVE = 2**31

Result = TypeVar("Result")


def get_ctc_lm_scale(compiler: GraphCompiler, open_vocabulary: bool | None) -> float | None:
    """Return the untuned `lm_scale` for a CTC-trained network, or None for `Decoder`'s default.

    If any word can be spelled, an LM at scale 1 replaces correct words that it lacks.
    """
    can_spell_oov = compiler.lexicon.written is not None and open_vocabulary is not False
    return _CTC_LM_SCALE if can_spell_oov else None


class Decoder:
    """A beam search through a lexicon and an n-gram.

    It maximises `acoustic_scale * am + lm_scale * lm + word_penalty * words` over word sequences,
    pronunciations and alignments. Here `am` is the sum of the network's scores along a path, `lm`
    is the log probability of its words, and `words` is their number.

    >>> import torch
    >>> compiler = GraphCompiler.from_texts(["turn on", "turn off"])
    >>> frames = [compiler.outputs.index(unit) for unit in [*"run", "<space>", *"on"]]
    >>> scores = 20 * torch.eye(compiler.num_outputs)[None, frames]
    >>> Decoder(compiler).best_paths(scores, [6])[0].words
    ['run', 'on']

    Args:
        compiler: provides the lexicon and the topology.
        lm: an n-gram over words, or over the characters or pieces of the lexicon, or the path of
            its ARPA file. None means the compiler's word LM or grammar if it has one, and otherwise
            a loop over the lexicon's words.
        open_vocabulary: whether words that are not in `lm` can be recognised: any word that the
            characters or pieces spell, or for phones any word of the lexicon. True by default,
            unless `lm` is a grammar.
        hotwords: words or phrases to boost, or a mapping from each to the bonus added to `am`,
            or the path of a file with a phrase per line and an optional `:bonus` after it.
            The default bonus makes the phrase more probable than an average word.
        beam: paths more than this below the best of their frame are pruned. By default 20, or if
            any word can be spelled, `12 * max(lm_scale, 1)`. In that case a token is not started
            if it scores more than `beam / 2` below the best unit of its frame.
        max_active: the maximum number of paths per frame. By default 200 if any word can be
            spelled, and otherwise 2,000. With an infinite `beam`, the default is unlimited.
        lattice_beam: a lattice contains the paths within this distance of the best. By default 10,
            or `beam / 2` if `beam` is specified.
        max_arcs: the maximum number of arcs in a lattice. The lattice beam is narrowed to meet it.
        acoustic_scale: the weight of the network's scores. By default the compiler's, as trained.
        lm_scale: the weight of the LM's scores. By default 1, or 0.3 for the loop over words if
            any word can be spelled.
        word_penalty: added for each word; negative values favour fewer words.
        calibration: the weights for word confidences that validation fitted, from
            `RescoringCallback.calibration` or `TrainedModel.calibration`. None means the defaults.
        frame_shift: seconds per frame. If None, word times are in frames.
        threads: the number of CPU threads, as for `LFMMILoss`.

    Attributes:
        hotwords: assignable. Assignment rebuilds only the hotword automaton.
        calibration: assignable.
        lm, open_vocabulary, scales: the effective values, with the defaults applied.
    """

    def __init__(
        self,
        compiler: GraphCompiler,
        lm: NgramLM | StrPath | None = None,
        *,
        open_vocabulary: bool | None = None,
        hotwords: Hotwords | None = None,
        beam: float | None = None,
        max_active: int | None = None,
        lattice_beam: float | None = None,
        max_arcs: int = 100_000,
        acoustic_scale: float | None = None,
        lm_scale: float | None = None,
        word_penalty: float = 0.0,
        calibration: Sequence[float] | None = None,
        frame_shift: float | None = None,
        threads: int | None = None,
    ) -> None:
        self.threads = validate_threads(threads)
        self.compiler, self.calibration = compiler, calibration
        self.frame_shift = validate_frame_shift(frame_shift)
        is_word_loop = lm is None and compiler.word_lm is None
        is_open_word_loop = (
            is_word_loop and compiler.lexicon.written is not None and open_vocabulary is not False
        )
        defaults = Scales(
            compiler.acoustic_scale, _WORD_LOOP_LM_SCALE if is_open_word_loop else 1.0
        )
        self.scales = defaults.apply_overrides(acoustic_scale, lm_scale, word_penalty)
        if beam is not None:
            beam = validate_float("beam", beam, greater_than=0, less_than=None)
        if max_active is not None:
            max_active = validate_int("max_active", max_active, minimum=1)
        if lattice_beam is not None:
            lattice_beam = validate_float("lattice_beam", lattice_beam, minimum=0, less_than=None)
        max_arcs = validate_int("max_arcs", max_arcs, minimum=1)
        self.search_space = space = SearchSpace(compiler, lm, open_vocabulary, self.scales.lm_scale)
        self.lm, self.open_vocabulary = space.lm, space.is_open_vocabulary

        # The default limits depend on whether any word can be spelled.
        if lattice_beam is None:
            lattice_beam = (beam or _DEFAULT_BEAM) / 2
        if beam is None:
            beam = (
                _OPEN_VOCABULARY_BEAM * max(self.scales.lm_scale, 1)
                if space.can_spell_oov
                else _DEFAULT_BEAM
            )
        if max_active is None and beam < math.inf:
            max_active = _OPEN_VOCABULARY_MAX_ACTIVE if space.can_spell_oov else _DEFAULT_MAX_ACTIVE
        self._search_config = SearchConfig(
            trie=space.lexicon_trie,
            topology=compiler.token_table.hmm_topology,
            tokens=space.alphabet.tokens,
            symbols=space.alphabet.symbols,
            lm=space.word_scorer,
            oov_model=space.oov_model,
            hotwords=self._compile_hotwords(hotwords),
            scales=self.scales,
            beam=beam,
            token_beam=beam / 2 if space.can_spell_oov else math.inf,
            max_active=min(max_active or _UNLIMITED_MAX_ACTIVE, _UNLIMITED_MAX_ACTIVE),
            lattice_beam=lattice_beam,
            max_arcs=max_arcs,
        )
        self._blank_check = BlankCheck(compiler)
        self._cost_model = AcousticCostModel(compiler)

    @property
    def calibration(self) -> Calibration:
        """The weights for word confidences. Assign None to restore the defaults."""
        return self._calibration

    @calibration.setter
    def calibration(self, calibration: Sequence[float] | None) -> None:
        self._calibration = validate_calibration(calibration)

    @property
    def hotwords(self) -> Hotwords | None:
        """A copy of the hotwords, with their weights. Assign to this property to change them."""
        return {" ".join(words): weight for words, weight in self.hotword_weights.items()}

    @hotwords.setter
    def hotwords(self, hotwords: Hotwords | None) -> None:
        self._search_config = self._search_config._replace(
            hotwords=self._compile_hotwords(hotwords)
        )

    def _compile_hotwords(self, hotwords: Hotwords | None) -> HotwordAutomaton:
        """Return the automaton of `hotwords`. Set `hotword_weights` only if they are valid."""
        space, lexicon = self.search_space, self.compiler.lexicon
        acoustic_scale, lm_scale, _ = self.scales
        lm_weight = lm_scale / acoustic_scale if acoustic_scale else 0.0
        phrases = parse_hotwords(hotwords, lexicon, space.score_phrase, lm_weight)
        automaton = build_hotword_automaton(
            phrases, lexicon, space.alphabet, space.word_to_index if phrases else {}
        )
        self.hotword_weights = phrases
        return automaton

    def lattices(self, scores: Tensor, lengths: Lengths) -> list[Lattice]:
        """Return a word lattice for each utterance of `scores`.

        Args:
            scores: (B, T, V) float, natural log; they need not be normalised.
            lengths: (B,) frame counts, in any order.
        """
        return self._decode_batch(self._search_config, scores, lengths, lambda lattice: lattice)

    def best_paths(self, scores: Tensor, lengths: Lengths) -> list[Hypothesis]:
        """Return the best path of each utterance. The arguments are as for `lattices`.

        This is faster than `lattices`, because it narrows the lattice beam to what the confidences
        require.
        """
        config = self._search_config
        if config.lattice_beam < math.inf:
            config = config._replace(lattice_beam=min(config.lattice_beam, CONFIDENCE_BEAM))
        return self._decode_batch(config, scores, lengths, Lattice.best_path)

    def _decode_batch(
        self,
        config: SearchConfig,
        scores: Tensor,
        lengths: Lengths,
        postprocess: Callable[[Lattice], Result],
    ) -> list[Result]:
        """Decode the utterances on a thread pool, and return `postprocess` of each lattice."""
        letters = self.search_space.alphabet.letters or ""
        output_options = LatticeOutputOptions(
            self.search_space.vocabulary,
            letters,
            self.frame_shift or 1,
            self.open_vocabulary,
            self._cost_model,
            self.calibration,
        )

        def decode_utterance(frames: np.ndarray) -> Result:
            trellis = run_beam_search(config, frames)
            return postprocess(build_lattice(config, frames, trellis, output_options))

        utterances = split_batch_scores(scores, lengths, self.compiler.num_outputs)
        self._blank_check(utterances)
        return map_on_threads(decode_utterance, utterances, get_thread_count(self.threads))
