"""Figures of error rates: over training, against the LM's scale, and against the audio saved."""

import math
from collections.abc import Mapping
from itertools import cycle

import numpy as np
from matplotlib.ticker import MaxNLocator

from .canvas import COLOURS, EXTENDED_COLOURS, SECOND_RUN_LINESTYLE, Canvas
from .records import Frontier
from .tables import is_error_rate

_AXES_RECT = 0.12, 0.12, 0.85, 0.72  # left, bottom, width and height, as fractions of the figure
# The y range above the full-clip error rate, in percentage points. Worse rules are not useful.
_ERROR_AXIS_MARGIN_PERCENT = 5.0


def plot_learning_curve(tag: str, runs: Mapping[str, np.ndarray]) -> Canvas:
    """Plot the scalar `tag` over training, from (points, 2) steps and values for each of `runs`.

    The second run is drawn dashed.
    """
    factor, unit = (100, "%") if is_error_rate(tag) else (1, "")
    step, value = next(iter(runs.values()))[-1]
    figure = Canvas(560, 420, f"{tag[:40]}: {factor * value:.3g}{unit} at step {step:.0f}")
    axes = figure.add_axes(
        _AXES_RECT, xlabel="training step", ylabel="error rate (%)" * is_error_rate(tag)
    )
    for points, colour, linestyle in zip(
        runs.values(), COLOURS[::2], ("solid", SECOND_RUN_LINESTYLE), strict=False
    ):
        axes.plot(
            points[:, 0], factor * points[:, 1], color=colour, linestyle=linestyle, marker="."
        )
    figure.add_legend(axes.lines, [name[-60:] for name in runs], 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    axes.grid(color="0.92")
    steps = np.unique(np.concatenate([points[:, 0] for points in runs.values()]))
    values_by_run = {name: dict(points.tolist()) for name, points in runs.items()}

    def format_tooltip(step: float) -> str:
        rows = (
            f"{name}: {factor * run_values[step]:.3g}{unit}"
            for name, run_values in values_by_run.items()
            if step in run_values
        )
        return "\n".join([f"step {step:.0f}", *rows])

    figure.add_x_axis_tooltips(axes, steps, map(format_tooltip, steps))
    return figure


def plot_lm_scale_sweep(
    error_rates_by_scale: Mapping[float, float],
    best_scale: float,
    best_penalty: float,
    baselines: Mapping[str, float],
    metric: str,
) -> Canvas:
    """Plot the error rate at each LM scale, with a horizontal line for each of `baselines`."""
    scales, rates = np.array(sorted(error_rates_by_scale.items())).T
    title = (
        f"Best: {error_rates_by_scale[best_scale]:.2%} at scale {best_scale:g} "
        f"and word penalty {best_penalty:g}"
    )
    figure = Canvas(560, 420, title)
    axes = figure.add_axes(_AXES_RECT, xlabel="LM scale", ylabel=f"{metric.upper()} (%)")
    axes.plot(scales, 100 * rates, "o-", color=COLOURS[0])
    for rate, colour in zip(baselines.values(), [*COLOURS[:0:-1], "grey"], strict=False):
        axes.axhline(100 * rate, color=colour, linestyle="--")
    axes.set_ylim(0, 1.1 * max(100 * max(*rates, *baselines.values()), 1))
    figure.add_legend(
        axes.lines, ["final lattice", *(name.replace("_", " ") for name in baselines)], 4
    )
    return figure


def plot_frontier(frontier: Frontier, second_run: Frontier | None = None) -> Canvas:
    """Plot each rule's threshold sweep and operating point, and the first rule of `second_run`."""
    title, label = "Error against audio saved; dots mark the thresholds", "audio saved (%)"
    if frontier.look_ahead is None:
        title, label = "Look-ahead is not counted", "audio saved if causal (%)"
    elif frontier.look_ahead == math.inf:
        title, label = "NOT ACHIEVABLE: the network sees all audio", "audio saved if causal (%)"
    figure = Canvas(560, 420, title)
    axes = figure.add_axes(
        _AXES_RECT, xlabel=label, ylabel=f"{frontier.metric.upper()} at exit (%)"
    )
    rules: list[tuple] = list(
        zip(
            frontier.rules,
            frontier.sweeps,
            frontier.chosen,
            cycle(EXTENDED_COLOURS),
            cycle(["solid"]),
        )
    )
    full_rates = [100 * run.full_rate for run in (frontier, second_run) if run]
    if second_run:
        rules.append(
            (
                "second run",
                second_run.sweeps[0],
                second_run.chosen[0],
                "black",
                SECOND_RUN_LINESTYLE,
            )
        )
    y_max, max_saved, lines = max(full_rates) + _ERROR_AXIS_MARGIN_PERCENT, 1.0, []
    for i, (_, sweep, operating_point, colour, linestyle) in enumerate(rules):
        saved, error_rates = 100 * sweep.T
        lines += axes.plot(
            saved, error_rates, color=colour, linestyle=linestyle, linewidth=1.2 if i else 2.4
        )
        axes.plot(*100 * operating_point, "o", color=colour)
        max_saved = max(max_saved, saved[error_rates <= y_max].max())
    lines.append(axes.axhline(full_rates[0], color="0.5", linestyle=":", linewidth=1))
    axes.set(xlim=(0, min(1.15 * max_saved, 100)), ylim=(max(min(full_rates) - 1, -0.1), y_max))
    figure.add_legend(lines, [*(name[:20] for name, *_ in rules), "whole clip"], 4)
    points = np.unique(frontier.sweeps[0], axis=0)
    points = points[100 * points[:, 0] <= axes.get_xlim()[1]]
    tooltips = (
        f"{frontier.rules[0]}: {rate:.2%} errors with {saved:.1%} saved" for saved, rate in points
    )
    figure.add_x_axis_tooltips(axes, 100 * points[:, 0], tooltips)
    return figure
