"""A line-wrapped transcript, with each word in a box that shows its score colour and its curves.

A box's width is proportional to its word's duration, but at least the width of its label, so labels
do not overlap at any speaking rate.
"""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba

from .canvas import (
    COLOURS,
    SECOND_RUN_LINESTYLE,
    Canvas,
    build_text_kwargs,
    compute_score_colour,
    estimate_text_width,
)
from .records import Utterance, WordScore
from .tables import EMPTY_HYPOTHESIS_LABEL, MISSING_WORD_LABEL, format_word_score

LINE_HEIGHT = 82  # in pixels, as are the next four constants
_BOX_Y_RANGE = 4, 64  # the top and bottom of a box within its line
_LABEL_BOTTOM = 22
_CURVE_Y_RANGE = 60, 26  # the y coordinates of the probabilities 0 and 1
_PADDING = 12
_LABEL_FONT_SIZE = 9  # in points
_MAX_LABEL_LENGTH = 40  # in characters
_WORDS_PER_LINE = 10  # approximate
_MAX_LINES = 12  # Above this limit, the lines with the lowest word scores are shown.


class WordBox(NamedTuple):
    """The horizontal extent of one word in its line, in pixels."""

    word_index: int
    left: float
    width: float


def compute_layout(utterance: Utterance, max_width: float) -> list[list[WordBox]]:
    """Wrap the words of `utterance` into lines of at most `max_width` pixels."""
    words, time_fractions = utterance.words, np.diff(utterance.cuts) / utterance.times[-1:]
    # Cap each width, so that a long pause does not fill the lines of a long sentence.
    preferred_fractions = np.minimum(
        time_fractions * max(len(words) / _WORDS_PER_LINE, 1), max(1 / 4, 2 / max(len(words), 2))
    )
    min_widths = [
        max(estimate_text_width(label, _LABEL_FONT_SIZE) for label in _format_labels(word))
        + _PADDING
        for word in words
    ]
    widths = np.minimum(np.maximum(preferred_fractions * max_width, min_widths), max_width)
    # Shrink the boxes if that fits them on one line.
    if sum(min_widths) < max_width < widths.sum() and len(words) <= _WORDS_PER_LINE:
        widths = (
            min_widths
            + (widths - min_widths) * (max_width - sum(min_widths)) / (widths - min_widths).sum()
        )
    lines: list[list[WordBox]] = []
    line_width = np.inf
    for i, width in enumerate(widths):
        if line_width + width > max_width + 0.5:
            lines.append([])
            line_width = 0
        lines[-1].append(WordBox(i, line_width, width))
        line_width += width
    lines_by_score = sorted(
        lines, key=lambda line: min(words[box.word_index].log_confidence for box in line)
    )
    return sorted(lines_by_score[:_MAX_LINES])


def _format_labels(word: WordScore) -> tuple[str, str]:
    """Return the label inside the box of `word`, and the hypothesis label below the box."""
    labels = (
        word.word or MISSING_WORD_LABEL,
        (word.heard or EMPTY_HYPOTHESIS_LABEL) if word.has_low_confidence else "",
    )
    word_label, hypothesis_label = (
        label if len(label) <= _MAX_LABEL_LENGTH else label[:_MAX_LABEL_LENGTH] + "…"
        for label in labels
    )
    return word_label, hypothesis_label


def draw_transcript(
    figure: Canvas,
    axes: Axes,
    utterance: Utterance,
    lines: list[list[WordBox]],
    second_run: Utterance | None,
) -> None:
    """Draw `lines` on `axes`, whose data coordinates are pixels from the top left."""
    boxes, box_colours, first_run_curves, second_run_curves = [], [], [], []
    matched_indices = _match_word_indices(utterance, second_run)
    for line_index, line in enumerate(lines):
        top, start = line_index * LINE_HEIGHT, utterance.cuts[line[0].word_index]
        time_label = f"{start:.1f} s" if utterance.unit == "s" else f"{start:.0f}"
        axes.text(
            -6,
            top + _BOX_Y_RANGE[0] + 11,
            time_label,
            ha="right",
            va="center",
            fontsize=8,
            color="0.4",
        )
        for i, left, width in line:
            word, right = utterance.words[i], left + width - 2
            upper, lower = top + _BOX_Y_RANGE[0], top + _BOX_Y_RANGE[1]
            # The curves need a pale background, so only the label strip is opaque.
            for bottom, alpha in (lower, 0.25), (top + _LABEL_BOTTOM, 1.0):
                boxes.append([(left, upper), (right, upper), (right, bottom), (left, bottom)])
                box_colours.append(to_rgba(compute_score_colour(word.log_confidence), alpha))
            style: dict[str, Any] = {"ha": "center", "fontsize": _LABEL_FONT_SIZE}
            label, hypothesis_label = _format_labels(word)
            axes.text((left + right) / 2, upper + 14, **build_text_kwargs(label), **style)
            if hypothesis_label:
                axes.text(
                    (left + right) / 2,
                    lower + 14,
                    **build_text_kwargs(hypothesis_label),
                    **style,
                    color="#a00000",
                )
            first_run_curves.append(_compute_curve_points(utterance, i, left, right, top))
            tooltip = format_word_score(word, utterance.unit)
            if second_run and i in matched_indices:
                second_run_curves.append(
                    _compute_curve_points(second_run, matched_indices[i], left, right, top)
                )
                second_word = second_run.words[matched_indices[i]]
                tooltip += f"\nsecond run: {format_word_score(second_word, second_run.unit)}"
            figure.add_tooltip(axes, [(left, upper), (right, lower)], tooltip)

    axes.add_collection(
        PolyCollection(boxes, facecolors=box_colours, edgecolors="0.75", linewidths=0.5)
    )
    for curve_pairs, linestyle in (
        (first_run_curves, "solid"),
        (second_run_curves, SECOND_RUN_LINESTYLE),
    ):
        for curve_index, colour in enumerate(COLOURS[1:]):
            segments = [pair[curve_index] for pair in curve_pairs]
            axes.add_collection(
                LineCollection(segments, colors=colour, linewidths=1.2, linestyles=[linestyle])
            )


def _compute_curve_points(
    utterance: Utterance, word_index: int, left: float, right: float, top: float
) -> list[np.ndarray]:
    """Return the (points, 2) pixel coordinates of each of the two curves of word `word_index`."""
    start, end = utterance.cuts[word_index : word_index + 2]
    frame_mask = (utterance.times > start + 1e-3) & (utterance.times <= end + 1e-3)
    xs, log_posteriors = utterance.times[frame_mask], utterance.by_word[:, frame_mask]
    if not frame_mask.any():  # The word's frames were dropped or attributed to the previous word.
        xs, log_posteriors = np.array([np.inf]), np.full((2, 1), utterance.words[word_index].score)
    xs = np.interp(xs, [start, end], [left, right])
    ys = top + np.interp(np.exp(log_posteriors), [0, 1], _CURVE_Y_RANGE)
    return [np.c_[np.r_[left, xs], np.r_[y[0], y]] for y in ys]


def _match_word_indices(utterance: Utterance, second_run: Utterance | None) -> dict[int, int]:
    """Map transcript word indices to those in `second_run`, whose missing-word gaps may differ."""
    if second_run is None or second_run.text != utterance.text:
        return {}
    first_indices, second_indices = (
        [i for i, word_score in enumerate(run.words) if word_score.word]
        for run in (utterance, second_run)
    )
    return dict(zip(first_indices, second_indices, strict=False))
