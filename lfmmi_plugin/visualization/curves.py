"""Figures of the prefix curves: for one utterance, and as an overview of a set."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import FuncNorm
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from . import transcript_plot
from .canvas import (
    COLOURS,
    EXTENDED_COLOURS,
    SECOND_RUN_LINESTYLE,
    Canvas,
    build_text_kwargs,
    compute_score_colour,
)
from .records import CURVE_NAMES, NORMALIZED_TIMES, Overview, Utterance
from .tables import MISSING_WORD_LABEL

# Training steps, and the (3, T) curves at each step.
CurveSnapshots = tuple[Sequence[int], Sequence[np.ndarray]]

_CURVE_DESCRIPTIONS = "W, if audio stops here", "a prefix of W so far", "W, if more may follow"
_LEGEND_LABELS = [
    f"{name}: {meaning}" for name, meaning in zip(CURVE_NAMES, _CURVE_DESCRIPTIONS, strict=True)
]
_WINDOWED_CURVE_LABEL = "on_track over one word's length"
_CAPTION = (
    "In each box the curves start afresh, and on_track ends at the word's confidence. "
    "Red words are doubted, and what was heard is below."
)
_FIGURE_WIDTH, _LEFT_MARGIN, _AXES_WIDTH = 970, 80, 810  # in pixels
_MAX_TOOLTIPS = 400  # per panel
_BAND_ROWS, _GAP_ROWS = 80, 6
_LABEL_BBOX_STYLE = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1.5}


def plot_utterance(
    utterance: Utterance, history: CurveSnapshots | None = None, second_run: Utterance | None = None
) -> Canvas:
    """Plot an utterance's word scores, its curves, and heat maps of the curves over training.

    Args:
        utterance: the utterance to plot.
        history: the utterance's curves at each validation run.
        second_run: the same utterance in a second run, which is drawn dashed.
    """
    # 1. Compute the height of each section in pixels. A multi-line transcript gets no linear
    #    probability panel, in which one error would push all later values to 0.
    lines = transcript_plot.compute_layout(utterance, _AXES_WIDTH) if utterance.words else []
    caption = _format_caption(utterance, lines)
    heights = {
        "head": 56 + 14 * caption.count("\n") + 14,
        "words": transcript_plot.LINE_HEIGHT * len(lines) + 6,
        "linear": 130 * (len(lines) <= 1),
        "log": 150,
        "maps": 270 * (history is not None and len(history[0]) > 1),
        "foot": 36,
    }
    total_height = sum(heights.values())
    title = f"{utterance.name[:80]}: log P(W|O) = {utterance.log_posterior:.2f}"
    figure = Canvas(_FIGURE_WIDTH, total_height, title)
    figure.add_legend([Line2D([], [], color=colour) for colour in COLOURS], _LEGEND_LABELS, 3)
    figure.text(
        10 / _FIGURE_WIDTH,
        1 - 52 / total_height,
        **build_text_kwargs(caption),
        va="top",
        fontsize=8,
        color="0.3",
    )
    bottoms = dict(zip(heights, total_height - np.cumsum(list(heights.values())), strict=True))

    def compute_rect(section: str, margin: int = 10) -> tuple[float, float, float, float]:
        bottom, height = bottoms[section] + margin, heights[section] - margin
        return (
            _LEFT_MARGIN / _FIGURE_WIDTH,
            bottom / total_height,
            _AXES_WIDTH / _FIGURE_WIDTH,
            height / total_height,
        )

    if lines:
        axes = figure.add_axes(
            compute_rect("words", 0), xlim=(0, _AXES_WIDTH), ylim=(heights["words"], 0)
        )
        axes.set_axis_off()
        transcript_plot.draw_transcript(figure, axes, utterance, lines, second_run)

    # 2. Plot the curves over time, in front of bars that mark the word intervals.
    runs = [(utterance, "solid"), *([(second_run, SECOND_RUN_LINESTYLE)] if second_run else [])]
    lower_limit = _compute_lower_limit(
        np.hstack([run.curves for run, _ in runs]), utterance.log_posterior
    )
    duration = utterance.times[-1] if len(utterance.times) else 1
    panels: list[tuple[Axes, Any]] = [
        (_add_log_axes(figure, compute_rect("log"), lower_limit), np.asarray)
    ]
    if heights["linear"]:
        panels.append((_add_linear_axes(figure, compute_rect("linear")), np.exp))
    bars = [(word.start, word.end - word.start) for word in utterance.words]
    bar_colours = [
        compute_score_colour(word.log_confidence) if word.has_low_confidence else "0.94"
        for word in utterance.words
    ]
    downsampled = utterance.downsample_frames(_MAX_TOOLTIPS)
    for axes, transform in panels:
        for run, linestyle in runs:
            for curve, colour in zip(run.curves, COLOURS, strict=True):
                axes.plot(run.times, transform(curve), color=colour, linestyle=linestyle)
        axes.broken_barh(bars, (0, 1), transform=axes.get_xaxis_transform(), facecolors=bar_colours)
        axes.set_xlim(0, duration)
        if len(downsampled.times):
            figure.add_x_axis_tooltips(
                axes, downsampled.times, _iterate_tooltips(downsampled, second_run)
            )

    bottom_axes = panels[0][0]
    if history is not None and heights["maps"]:
        bottom_axes = _draw_heat_maps(figure, compute_rect("maps"), history, duration, lower_limit)
    for axes, _ in panels:
        if axes is not bottom_axes:
            axes.set_xticks([])
    bottom_axes.set_xlabel("audio heard (s)" if utterance.unit == "s" else "frames heard")
    return figure


def _format_caption(utterance: Utterance, lines: list[list[transcript_plot.WordBox]]) -> str:
    if not lines:
        prefix = "" if utterance.log_posterior > -np.inf else "No path through the frames spells: "
        return textwrap.fill(prefix + utterance.text, 110, max_lines=6, placeholder=" …")
    num_drawn_words = sum(map(len, lines))
    truncation_note = f"\nThese lines have the worst of {len(utterance.words)} words." * (
        num_drawn_words < len(utterance.words)
    )
    return _CAPTION + truncation_note


def _iterate_tooltips(utterance: Utterance, second_run: Utterance | None) -> Iterator[str]:
    """Yield the tooltip text of each frame of `utterance`."""
    word_indices = np.searchsorted(utterance.cuts[1:-1], utterance.times - 1e-3)
    curves_by_run = [utterance.curves]
    if second_run is not None and len(second_run.times):
        nearest_frames = np.searchsorted(second_run.times[:-1], utterance.times - 1e-3)
        curves_by_run.append(second_run.curves[:, nearest_frames])
    for time, word_index, frame_values in zip(
        utterance.times, word_indices, np.transpose(curves_by_run).tolist(), strict=True
    ):
        word = (
            f": {utterance.words[word_index].word or MISSING_WORD_LABEL}" if utterance.words else ""
        )
        formatted_values = (
            " and ".join(f"{x:.2f}" for x in run_values) for run_values in frame_values
        )
        yield "\n".join(
            [
                f"{time:g} {utterance.unit}{word}",
                *map("log {} {}".format, CURVE_NAMES, formatted_values),
            ]
        )


def _add_linear_axes(figure: Canvas, rect: Any) -> Axes:
    return figure.add_axes(rect, ylabel="probability", ylim=(-0.04, 1.04), yticks=[0, 0.5, 1])


def _add_log_axes(figure: Canvas, rect: Any, lower_limit: float) -> Axes:
    axes = figure.add_axes(rect, ylabel="log probability", ylim=(lower_limit, -0.04 * lower_limit))
    axes.yaxis.set_major_locator(MaxNLocator(3))
    return axes


def _draw_heat_maps(
    figure: Canvas, rect: Any, history: CurveSnapshots, duration: float, lower_limit: float
) -> Axes:
    """Draw a band per curve, with steps increasing upwards. Axes are slow, so bands share one."""
    axes = figure.add_axes(rect)
    steps = np.array(history[0])
    row_steps = np.linspace(steps[0], steps[-1], _BAND_ROWS)
    nearest_snapshots = np.abs(row_steps[:, None] - steps).argmin(axis=1)
    bands = np.array(history[1])[nearest_snapshots].transpose(1, 0, 2)[::-1].clip(min=lower_limit)
    gaps = np.full((3, _GAP_ROWS, bands.shape[2]), np.nan)
    rows = np.concatenate([bands, gaps], axis=1).reshape(-1, bands.shape[2])[:-_GAP_ROWS]
    # A square-root scale separates 0.5 from 0.99, and still shows a curve that lies near -30.
    norm = FuncNorm((lambda x: -np.sqrt(np.abs(x)), lambda x: -np.square(x)), lower_limit, 0)
    image = axes.imshow(
        rows,
        "viridis",
        norm,
        aspect="auto",
        interpolation="nearest",
        origin="lower",
        extent=(0, duration, 0, len(rows)),
    )
    bottoms = np.arange(3) * (_BAND_ROWS + _GAP_ROWS)
    ticks = (bottoms[:, None] + [3, _BAND_ROWS - 3]).ravel()
    axes.set_yticks(ticks, [str(steps[0]), str(steps[-1])] * 3, fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.set_ylabel("training step")
    for bottom, label in zip(bottoms[::-1], CURVE_NAMES, strict=True):
        axes.text(
            0.01 * duration,
            bottom + _BAND_ROWS - 3,
            label,
            va="top",
            fontsize=8,
            bbox=_LABEL_BBOX_STYLE,
        )
    colorbar_ticks = [tick for tick in (0, -1, -4, -16, -64, -256, -1024) if tick >= lower_limit]
    colorbar_axes = figure.add_axes((rect[0] + rect[2] + 0.01, rect[1], 0.012, rect[3]))
    figure.colorbar(image, colorbar_axes, ticks=colorbar_ticks, label="log probability")
    return axes


def _compute_lower_limit(curves: np.ndarray, final_log_posterior: float) -> float:
    """Return a y limit below all of `predictive` and `on_track`, and `final_log_posterior`."""
    visible_values = np.append(curves[1:], final_log_posterior)
    return 1.15 * min(visible_values[np.isfinite(visible_values)].min(initial=0), -4.0)


def plot_overview(
    overview: Overview, step: int | None, second_run: Overview | None = None
) -> Canvas:
    """Plot the curves' mean and 10th to 90th percentile range. `second_run` is drawn dashed."""
    step_suffix = "" if step is None else f" at step {step}"
    figure = Canvas(560, 420, f"{overview.count} utterances{step_suffix}: mean, and middle 80%")
    runs = [(overview, "solid"), *([(second_run, SECOND_RUN_LINESTYLE)] if second_run else [])]
    lower_limit = _compute_lower_limit(np.hstack([run.low for run, _ in runs]), overview.low[0, -1])
    linear_axes = _add_linear_axes(figure, (0.13, 0.5, 0.84, 0.34))
    log_axes = _add_log_axes(figure, (0.13, 0.12, 0.84, 0.35), lower_limit)
    band_style: dict[str, Any] = {"alpha": 0.14, "linewidth": 0}
    for i, colour in enumerate(EXTENDED_COLOURS[:4]):
        for run, linestyle in runs:
            linear_axes.plot(
                NORMALIZED_TIMES, run.probability[i], color=colour, linestyle=linestyle
            )
            log_axes.plot(NORMALIZED_TIMES, run.log[i], color=colour, linestyle=linestyle)
        percentile_range = np.maximum([overview.low[i], overview.high[i]], 2 * lower_limit)
        linear_axes.fill_between(
            NORMALIZED_TIMES, *np.exp(percentile_range), color=colour, **band_style
        )
        log_axes.fill_between(NORMALIZED_TIMES, *percentile_range, color=colour, **band_style)
    figure.add_legend(linear_axes.lines[:: len(runs)], [*_LEGEND_LABELS, _WINDOWED_CURVE_LABEL], 2)
    linear_axes.set(xlim=(0, 1), xticks=[])
    log_axes.set(xlim=(0, 1), xlabel="share of the utterance heard")
    for axes, means in (linear_axes, overview.probability), (log_axes, overview.log):
        rows = (
            map("{} {:.3g}".format, [*CURVE_NAMES, _WINDOWED_CURVE_LABEL], column)
            for column in means.T
        )
        tooltips = (
            "\n".join([f"{x:.0%} heard", *row])
            for x, row in zip(NORMALIZED_TIMES, rows, strict=True)
        )
        figure.add_x_axis_tooltips(axes, NORMALIZED_TIMES, tooltips)
    return figure
