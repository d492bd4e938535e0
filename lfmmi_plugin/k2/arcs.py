"""The optional import of k2, and the conversion of its arcs to and from arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..utils.validation import LFMMIError

# Aliases of k2's classes, for annotations that must not import k2.
Fsa = Any
SymbolTable = Any

FINAL_LABEL = -1  # the label of the arcs into an Fsa's last state, which carry the final scores


def load_k2() -> ModuleType:
    """Import and return k2. Each build needs one torch version, so only an import can test it."""
    try:
        import k2
    except (ImportError, OSError) as error:
        raise ImportError(
            f"k2 cannot be imported: {error}\nInstall the k2 wheel that was built for torch "
            f"{torch.__version__}, from https://k2-fsa.github.io/k2/cuda.html or "
            "https://k2-fsa.github.io/k2/cpu.html."
        ) from error
    return k2


@contextmanager
def use_k2_settings() -> Iterator[None]:
    """Override two trainer settings that break k2: inference mode and a non-float32 default."""
    dtype, is_grad_enabled = torch.get_default_dtype(), torch.is_grad_enabled()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            yield
    finally:
        torch.set_default_dtype(dtype)


def make_fsa(src: np.ndarray, dst: np.ndarray, label: np.ndarray, score: np.ndarray) -> Fsa:
    """Build an Fsa from arcs that are sorted by `src` and include a `FINAL_LABEL` arc."""
    columns = src, dst, label, score.astype(np.float32).view(np.int32)
    return load_k2().Fsa(torch.from_numpy(np.stack(columns, axis=1, dtype=np.int32)))


def validate_single_fsa(fsa: Fsa) -> Fsa:
    """Return `fsa` on the CPU, after checking that it is one Fsa or an FsaVec of one."""
    if not isinstance(fsa, load_k2().Fsa):
        raise LFMMIError(f"fsa must be a k2.Fsa, not {type(fsa).__name__}.")
    if len(fsa.shape) == 3 and fsa.shape[0] != 1:
        raise LFMMIError(f"fsa is a vector of {fsa.shape[0]} Fsas. Pass one of them, as fsa[0].")
    return (fsa[0] if len(fsa.shape) == 3 else fsa).to("cpu")


def read_arcs(fsa: Fsa) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the int64 sources, destinations and labels of one `fsa`, and its float64 scores."""
    if not fsa.num_arcs:
        raise LFMMIError(
            "fsa has no arcs. If it is a search result, no path reached a final state."
        )
    src, dst, label = fsa.arcs.values()[:, :3].long().numpy().T
    score = fsa.scores.detach().double().numpy()
    if (invalid_arcs := np.flatnonzero(~(score < np.inf))).size:
        raise LFMMIError(
            f"arc {invalid_arcs[0]} of fsa has a score of NaN or +inf: "
            f"{score[invalid_arcs[0]]}. Scores must be below +inf."
        )
    return src, dst, label, score
