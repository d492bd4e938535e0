"""Exact lattice-free MMI training, and the transcript's posterior after every frame.

Each name is imported on first use, so reading a language model does not load torch, and
the loss does not load Lightning.
"""

import ast
from importlib import import_module
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from .compat import old_pickles  # noqa: F401 (It registers an importer.)

__version__ = "0.2.0"

# The public names. Editors read this list, and so does `_MODULES` below.
if TYPE_CHECKING:
    from .alignment.forced_alignment import align as align
    from .alignment.hypothesis import Hypothesis as Hypothesis
    from .callbacks.early_exit import EarlyExitCallback as EarlyExitCallback
    from .callbacks.prefix_curves import PrefixCurveCallback as PrefixCurveCallback
    from .callbacks.rescoring import RescoringCallback as RescoringCallback
    from .checkpoint import load_compiler as load_compiler
    from .decoding.candidates import HypothesisScorer as HypothesisScorer
    from .decoding.decoder import Decoder as Decoder
    from .decoding.lattice.lattice import Lattice as Lattice
    from .decoding.two_pass import TwoPassDecoder as TwoPassDecoder
    from .early_exit.decoder import Decision as Decision
    from .early_exit.decoder import ExitDecoder as ExitDecoder
    from .early_exit.decoder import ExitStream as ExitStream
    from .early_exit.look_ahead import measure_look_ahead as measure_look_ahead
    from .early_exit.proposals import ProposalEvent as ProposalEvent
    from .early_exit.rules import AllOf as AllOf
    from .early_exit.rules import AnyOf as AnyOf
    from .early_exit.rules import EndOfUtterance as EndOfUtterance
    from .early_exit.rules import ExitRule as ExitRule
    from .early_exit.rules import KaldiEndpoint as KaldiEndpoint
    from .early_exit.rules import Margin as Margin
    from .early_exit.rules import Patience as Patience
    from .early_exit.rules import PosteriorThreshold as PosteriorThreshold
    from .early_exit.rules import TrailingBlanks as TrailingBlanks
    from .early_exit.trace import Trace as Trace
    from .forward_backward.api import PrefixScores as PrefixScores
    from .forward_backward.api import occupancies as occupancies
    from .forward_backward.api import prefix_scores as prefix_scores
    from .forward_backward.k2.lattices import k2_lattices as k2_lattices
    from .graphs.compiler import GraphCompiler as GraphCompiler
    from .graphs.graph import Graph as Graph
    from .inputs.supervisions import split_supervisions as split_supervisions
    from .language.lexicon import Lexicon as Lexicon
    from .language.neural import NeuralLM as NeuralLM
    from .language.ngram import NgramLM as NgramLM
    from .loss.module import LFMMILoss as LFMMILoss
    from .loss.result import Curves as Curves
    from .loss.result import LFMMIResult as LFMMIResult
    from .utils.validation import LFMMIError as LFMMIError
    from .visualization.records import WordScore as WordScore

_MODULES = {
    alias.name: f".{node.module}"
    for node in ast.walk(ast.parse(files(__name__).joinpath("__init__.py").read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.level
    for alias in node.names
    if alias.asname
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
