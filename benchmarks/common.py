"""Helpers that the benchmarks share: loading public data, and interleaved timing."""

import gzip
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from lfmmi_plugin import Lexicon


def get_data_directory() -> Path:
    if not os.environ.get("LFMMI_TEST_DATA"):
        sys.exit("Set LFMMI_TEST_DATA to the directory of public test data (see CONTRIBUTING.md).")
    return Path(os.environ["LFMMI_TEST_DATA"])


def load_cmudict() -> Lexicon:
    return Lexicon.from_file(
        get_data_directory() / "lexicons/cmudict_librispeech.dict.gz", case="upper"
    )


def read_librispeech_transcripts(split: str, lexicon: Lexicon) -> list[str]:
    """Read the transcripts of `dev_clean` or `test_clean`, dropping words not in `lexicon`."""
    with gzip.open(get_data_directory() / f"text/librispeech_{split}.txt.gz", "rt") as file:
        return [" ".join(word for word in line.split()[1:] if word in lexicon) for line in file]


def measure_median_seconds(round_count: int, *functions: Callable[[int], object]) -> list[float]:
    """Return the median seconds of each function, called with 0, 1, ... `round_count`.

    Calls are interleaved, so that machine load affects all equally. Round 0 is an untimed warm-up.
    """
    times: list[list[float]] = [[] for _ in functions]
    for round_index in range(round_count + 1):
        for function, seconds in zip(functions, times, strict=True):
            start = time.perf_counter()
            function(round_index)
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


def describe_machine() -> str:
    return f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
