"""The options of the early-exit search."""

from dataclasses import dataclass
from os import PathLike

from ..files import StrPath
from ..graphs.compiler import GrammarSentences
from ..language.ngram import NgramLM
from ..language.words import require_list
from ..utils.validation import LFMMIError, validate_float, validate_int


@dataclass(frozen=True)
class SearchOptions:
    """The options that a tuned threshold depends on. `ExitDecoder` documents each field.

    They are validated here, because a callback receives them long before it has a compiler.
    """

    grammar: GrammarSentences | None = None
    lm: NgramLM | StrPath | None = None
    open_vocabulary: bool | None = None
    out_of_grammar: float | None = None
    beam: float | None = None
    max_active: int | None = None
    commit: float | None = None

    def __post_init__(self) -> None:
        if self.grammar is not None and self.lm is not None:
            raise LFMMIError("grammar and lm are mutually exclusive. Pass only one, not both.")
        if self.grammar is not None:
            require_list(self.grammar, "grammar", "sentences")
        if not isinstance(self.lm, NgramLM | str | PathLike | None):
            raise LFMMIError(
                f"lm must be an NgramLM or the path of an ARPA file, not {self.lm!r:.60}."
            )
        if self.open_vocabulary not in (None, True, False):
            raise LFMMIError(f"open_vocabulary must be a bool, not {self.open_vocabulary!r:.60}.")
        if self.out_of_grammar is not None:
            validate_float("out_of_grammar", self.out_of_grammar, minimum=0, less_than=0.5)
        if self.beam is not None:
            validate_float("beam", self.beam, greater_than=0, less_than=None)
        if self.max_active is not None:
            validate_int("max_active", self.max_active, minimum=1)
        if self.commit is not None:
            validate_float("commit", self.commit, greater_than=0.5, less_than=1)
