"""Digests that identify a search. A checkpoint stores one with the thresholds tuned for it."""

import hashlib
import zlib
from collections.abc import Iterable
from enum import Enum, auto

import numpy as np

from ..language.ngram import NgramLM
from ..language.words import BOS, EOS, normalize_nfc
from .options import SearchOptions

# Scores are rounded to this many nats, so that the weights 1:3 and 0.1:0.3 have the same digest.
_SCORE_RESOLUTION = 2.0**-20
_MAX_SCORE_MAGNITUDE = 1000.0  # The probability of a lower score underflows to 0.


class FingerprintMatch(Enum):
    """How a search relates to the one that stored thresholds were tuned for."""

    SAME = auto()
    DIFFERENT = auto()
    UNVERIFIED = auto()  # The state has format 1 or 2; see `compute_format_2_checksum`.


def compute_digest(values: Iterable[object]) -> str:
    """Return a digest of `values`, which consist of built-in types."""
    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        digest.update(ascii(value).encode() + b"\n")
    return digest.hexdigest()


def quantize_scores(scores: np.ndarray | list[float]) -> np.ndarray:
    """Return the natural logs `scores` as int64 multiples of `_SCORE_RESOLUTION`."""
    clipped_scores = np.clip(scores, -_MAX_SCORE_MAGNITUDE, _MAX_SCORE_MAGNITUDE)
    return np.rint(clipped_scores / _SCORE_RESOLUTION).astype(np.int64)


def compute_lm_checksum(lm: NgramLM) -> int:
    """Return a checksum of the n-grams and scores of `lm` that does not depend on its word ids."""
    words, bos, checksum = list(map(normalize_nfc, lm.words)), lm.index(BOS), 0
    words[lm.eos] = EOS
    if bos is not None:
        words[bos] = BOS
    word_hashes = np.array([int(compute_digest([word])[:16], 16) for word in words], np.uint64)
    for order, (word_ids, scores, backoffs) in enumerate(lm.ngrams(), 1):
        # No search reads the score of `<s>`, or the back-off of an n-gram that cannot be extended.
        is_start, is_end = word_ids[:, -1] == bos, word_ids[:, -1] == lm.eos
        score_codes = quantize_scores(np.where(is_start, 0, scores))
        backoff_codes = quantize_scores(np.where(is_end | (order == lm.order), 0, backoffs))
        hashes = np.zeros(len(scores), np.uint64)
        for column in word_ids.T:
            hashes = _mix_bits(hashes + word_hashes[column])
        for codes in score_codes, backoff_codes:
            hashes = _mix_bits(hashes + codes.view(np.uint64))
        checksum += int(hashes[~is_start | (backoff_codes != 0)].sum())
    return checksum % 2**64


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the finaliser of SplitMix64 to the uint64 `values`."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


def compute_format_2_checksum(
    words: list[str], lm: NgramLM, options: SearchOptions, is_unpruned: bool
) -> int:
    """Return the checksum that callback states 1 and 2 store instead of a fingerprint.

    It omits the LM's scores, so it can show that two searches differ, but not that they are equal.
    """
    beam = float(options.beam or (np.inf if is_unpruned else 20))
    max_active = options.max_active or (2**31 if is_unpruned else 1000)
    optional_values = (
        x for x in (options.open_vocabulary, options.out_of_grammar) if x is not None
    )
    description = " ".join(map(str, [words, beam, max_active, options.commit, *optional_values]))
    return zlib.crc32(lm.trie.word.data, zlib.crc32(description.encode()))
