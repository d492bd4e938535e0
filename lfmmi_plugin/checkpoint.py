"""The serialisation of a `GraphCompiler` in a checkpoint.

The format is a NumPy `.npz` archive without pickles:

- `header`: UTF-8 JSON with `version`, the compiler's options, `units`, `lexicon`, and the LM's
  `level` ("token" or "word"), `words` and `order`;
- `words_N`, `scores_N`, `backoffs_N`: the LM's n-grams of each order N;
- `pieces`: the lexicon's SentencePiece model, if it has one.

Format 1 has a token LM and none of the fields in `_FORMAT_2_DEFAULTS`. Formats 1 and 2 are a uint8
tensor under `LEGACY_COMPILER_KEY`. Format 3 is the loss's extra state, encoded by
`loss/extra_state.py`. It may add the option `out_of_grammar`, and a `tokenizer` field in `lexicon`,
which holds the stored subset of a Hugging Face tokenizer.

A compiler, a lexicon or an LM among a module's hyperparameters is pickled as such an archive too,
with only the fields that apply to it.
"""

import copyreg
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .files import FormatError, StrPath, fetch_file, validate_file_path
from .graphs.compiler import GraphCompiler
from .language.lexicon import Lexicon
from .language.ngram import NgramLM
from .language.trie import Ngrams
from .language.units import BLANK
from .language.words import normalize_nfc
from .loss import extra_state
from .utils.validation import LFMMIError, describe_value

FORMAT_VERSION = 3
EXTRA_STATE_KEY = "_extra_state"  # torch's state dict key for the result of `get_extra_state`
# The state dict keys of formats 1 and 2.
LEGACY_COMPILER_KEY, LEGACY_BATCHES_KEY = "lfmmi_compiler", "lfmmi_batches"

_OUTPUT_OPTIONS = "topology", "silence", "end_token"
_WEIGHT_OPTIONS = "acoustic_scale", "out_of_grammar"  # These do not change the output units.
_FORMAT_2_DEFAULTS = {"level": "token", "silence": None, "end_token": False, "acoustic_scale": 1.0}

_archive_cache: WeakKeyDictionary[GraphCompiler, bytes] = WeakKeyDictionary()


def pack_archive(item: GraphCompiler | Lexicon | NgramLM) -> bytes:
    """Serialise `item` as an `.npz` archive."""
    if isinstance(item, Lexicon):
        return _build_archive(item, None)
    if isinstance(item, NgramLM):
        return _build_archive(None, item)
    if item not in _archive_cache:
        options = {name: getattr(item, name) for name in (*_OUTPUT_OPTIONS, *_WEIGHT_OPTIONS)}
        level = "word" if item.token_lm is None else "token"
        _archive_cache[item] = _build_archive(
            item.lexicon, item.token_lm or item.word_lm, level=level, **options
        )
    return _archive_cache[item]


def _build_archive(lexicon: Lexicon | None, lm: NgramLM | None, **options: Any) -> bytes:
    header = {"version": FORMAT_VERSION, **options}
    arrays: dict[str, Any] = {}
    if lexicon is not None:
        settings = lexicon.settings()
        if pieces := settings.pop("pieces"):
            arrays["pieces"] = np.frombuffer(pieces, np.uint8)
        header |= {"units": settings["units"], "lexicon": settings}
    if lm is not None:
        header |= {"words": lm.words, "order": lm.order}
        for n, ngrams in enumerate(lm.ngrams(), 1):
            arrays |= {f"{field}_{n}": array for field, array in ngrams._asdict().items()}
    archive = io.BytesIO()
    np.savez_compressed(
        archive, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays
    )
    return archive.getvalue()


def unpack(archive: bytes) -> GraphCompiler | Lexicon | NgramLM:
    """Deserialise a result of `pack_archive`. Pickles refer to this function by module and name."""
    header, arrays = _read_archive(archive)
    with _wrap_corruption_errors():
        if "lexicon" not in header:
            return _build_lm(header, arrays)
        pieces = arrays["pieces"].tobytes() if "pieces" in arrays else None
        lexicon = Lexicon(**header["lexicon"], pieces=pieces)
        if "order" not in header:
            return lexicon
        options = {name: header[name] for name in _OUTPUT_OPTIONS}
        options["out_of_grammar"] = header.get("out_of_grammar", 0.0)
        options[f"{header['level']}_lm"] = _build_lm(header, arrays)
        compiler = GraphCompiler(lexicon, **options).scaled(header["acoustic_scale"])
    # Cache the bytes, so that a resumed run stores an identical entry.
    if header["version"] == FORMAT_VERSION:
        _archive_cache[compiler] = archive
    return compiler


def _build_lm(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> NgramLM:
    orders = [
        Ngrams(*(arrays[f"{field}_{n}"] for field in Ngrams._fields))
        for n in range(1, header["order"] + 1)
    ]
    return NgramLM(header["words"], orders)


# `weights_only=True` may call `unpack`, which builds nothing but these three classes from data.
for _pickled_class in GraphCompiler, Lexicon, NgramLM:
    copyreg.pickle(_pickled_class, lambda item: (unpack, (pack_archive(item),)))  # type: ignore[arg-type]
torch.serialization.add_safe_globals([unpack])


@contextmanager
def _wrap_corruption_errors() -> Iterator[None]:
    try:
        yield
    except ImportError:  # The entry is valid, but its tokenizer needs a missing library.
        raise
    except Exception as error:  # zipfile, NumPy and the constructors raise different types.
        raise LFMMIError(
            f"The checkpoint's compiler is corrupt ({error!s:.200}). If it is an average of "
            "checkpoints with different compilers or from an older release, copy the loss's state "
            "dict entries from one of them. To load only the weights, omit those entries."
        ) from error


def _read_archive(archive: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with _wrap_corruption_errors():
        arrays = dict(np.load(io.BytesIO(archive)))
        header = _FORMAT_2_DEFAULTS | json.loads(arrays.pop("header").tobytes())
        is_newer = header["version"] > FORMAT_VERSION
    if is_newer:
        raise LFMMIError(
            f"The checkpoint stores its compiler in format {header['version']}, but this release "
            f"reads up to {FORMAT_VERSION}. Upgrade lfmmi-plugin."
        )
    return header, arrays


def read_entry(entry: Tensor) -> tuple[bytes, float]:
    """Return the compiler archive in `entry`, empty if it has none, and the warm-up batch count."""
    with _wrap_corruption_errors():
        if not extra_state.is_entry(entry):
            raise LFMMIError(f"its entry was overwritten with {describe_value(entry)}")
        return extra_state.decode_entry(entry)


def upgrade_state_dict(state: dict[str, Any], prefix: str, default_batch_count: int) -> None:
    """Convert a loss's entries of formats 1 and 2, under `prefix` in `state`, to format 3."""
    archive = state.pop(prefix + LEGACY_COMPILER_KEY, None)
    batch_count = state.pop(prefix + LEGACY_BATCHES_KEY, None)
    if archive is not None or batch_count is not None:
        with _wrap_corruption_errors():
            content = b"" if archive is None else archive.cpu().to(torch.uint8).numpy().tobytes()
            state[prefix + EXTRA_STATE_KEY] = extra_state.encode_entry(
                content, int(default_batch_count if batch_count is None else batch_count)
            )


def require_same_outputs(archive: bytes, compiler: GraphCompiler) -> None:
    """Raise if the output units or options in `archive` differ from those of `compiler`."""
    header, _ = _read_archive(archive)
    with _wrap_corruption_errors():
        # Formats 1 and 2 stored the unit names in NFC, whatever their original Unicode form.
        stored_units, current_units = (
            list(map(normalize_nfc, units)) for units in (header["units"], compiler.lexicon.units)
        )
        stored_blank = stored_units.index(normalize_nfc(header["lexicon"].get("blank", BLANK)))
        options = {name: header[name] for name in _OUTPUT_OPTIONS}
    remedy = "or lfmmi_plugin.load_compiler(checkpoint)."
    if stored_units != current_units:
        raise LFMMIError(
            f"The checkpoint was trained with other units: {len(stored_units)} stored, "
            f"{len(current_units)} in the current compiler. The units in only one of them include "
            f"{sorted(set(stored_units) ^ set(current_units))[:10]}. To resume from it, use its "
            f"original lexicon or texts, {remedy}"
        )
    if stored_blank != (current_blank := compiler.lexicon.blank):
        raise LFMMIError(
            f"The checkpoint was trained with the blank {stored_units[stored_blank]!r} at index "
            f"{stored_blank}, not {current_units[current_blank]!r} at index {current_blank}. To "
            f"resume from it, pass blank={stored_blank} to the lexicon, {remedy}"
        )
    for name, value in options.items():
        if value != getattr(compiler, name):
            raise LFMMIError(
                f"The checkpoint was trained with {name}={value!r}, not "
                f"{getattr(compiler, name)!r}. To resume from it, use the stored value, {remedy}"
            )


def read_checkpoint(path: StrPath) -> dict[str, Any]:
    """Load the checkpoint at the local path or fsspec URL `path`. No pickled code runs."""
    with fetch_file(path) as local_path:
        return _read_local_checkpoint(local_path)


def _read_local_checkpoint(path: StrPath) -> dict[str, Any]:
    file = validate_file_path(path)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Corrupt bytes make the unpickler raise arbitrary types.
        if match := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise FormatError(
                path,
                None,
                f"it contains an object of the class {match[1]}, and unpickling objects can run "
                "code. Exclude them, as with save_hyperparameters(ignore=...). If you trust the "
                "file, load it with torch.load and pass the result instead of the path.",
            ) from None
        content = None
    if not isinstance(content, dict):
        raise FormatError(
            path,
            None,
            "this is not a checkpoint, or is truncated: torch.load did not return a dict. Copy it "
            "again.",
        )
    return content


def load_compiler(
    checkpoint: StrPath | Mapping[str, Any], *, loss: str | None = None
) -> GraphCompiler:
    """Return the compiler stored in `checkpoint`, which the model was trained with.

    >>> from lfmmi_plugin import LFMMILoss
    >>> model = torch.nn.ModuleDict({"loss": LFMMILoss(GraphCompiler.from_texts(["on", "no"]))})
    >>> load_compiler(model.state_dict()).outputs == model["loss"].compiler.outputs
    True

    Args:
        checkpoint: a Lightning checkpoint or a `state_dict()`, or the path or fsspec URL of either.
        loss: the name of the `LFMMILoss` in the module, if there are several.
    """
    content = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
    source = "The checkpoint" if content is checkpoint else checkpoint
    archives = _find_stored_compilers(content)
    if not archives:
        raise LFMMIError(
            f"{source} contains no compiler: its model had no LFMMILoss, or the entry is corrupt."
        )
    if loss not in archives and (loss is not None or len(archives) > 1):
        raise LFMMIError(
            f"loss={loss!r:.60} does not identify a loss in {source}. Expected one of "
            f"{list(archives)}."
        )
    try:
        compiler = unpack(archives[next(iter(archives)) if loss is None else loss])
        if not isinstance(compiler, GraphCompiler):
            raise LFMMIError(
                "The checkpoint's compiler is corrupt: it lacks a lexicon or an LM, and loads as "
                f"a {type(compiler).__name__} instead of a GraphCompiler."
            )
        return compiler
    except LFMMIError as error:
        if isinstance(checkpoint, Mapping):
            raise
        raise FormatError(checkpoint, None, str(error)) from error


def _find_stored_compilers(content: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the compiler archives in the checkpoint `content`, by the name of their loss."""
    # Lightning stores the weights under "state_dict", and icefall under "model".
    raw_state = content.get("state_dict", content.get("model", content))
    state = (
        {str(key): raw_state[key] for key in raw_state} if isinstance(raw_state, Mapping) else {}
    )
    for key in [key for key in state if key.endswith(LEGACY_COMPILER_KEY)]:
        upgrade_state_dict(state, key.removesuffix(LEGACY_COMPILER_KEY), 0)
    entries = {
        key.removesuffix(EXTRA_STATE_KEY)[:-1]: extra_state.decode_entry(value)[0]
        for key, value in state.items()
        if key.endswith(EXTRA_STATE_KEY) and extra_state.is_entry(value)
    }
    return {name: archive for name, archive in entries.items() if archive}
