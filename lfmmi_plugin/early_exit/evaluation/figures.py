"""The figures of an `ExitAnalysis`."""

from collections.abc import Mapping

import numpy as np

from ...visualization import error_rate_plots
from ...visualization.canvas import COLOURS, Canvas
from ...visualization.records import Frontier
from ..rules import PROPOSAL_RULE, ExitRule, TrailingBlanks
from .analysis import ActiveRules, ExitAnalysis, ExitResults

_MIN_WASTE_AXIS_LIMIT = 2.0  # proposals per utterance


FIGURE_NAMES = "frontier", "calibration", "proposals", "rejection"


def draw_figures(
    analysis: ExitAnalysis, rules: Mapping[str, ExitRule], active_rules: ActiveRules
) -> tuple[dict[str, Canvas], Frontier]:
    """Draw the figures of `FIGURE_NAMES` that have data, and return them with the frontier."""
    exits = analysis.compute_exits(next(iter(active_rules.values())))
    points = compute_frontier(analysis, rules, active_rules)
    figures = {
        "frontier": error_rate_plots.plot_frontier(points),
        "calibration": draw_calibration(analysis),
    }
    if PROPOSAL_RULE in rules:
        figures["proposals"] = draw_proposal_latency(
            analysis, rules[PROPOSAL_RULE], active_rules[PROPOSAL_RULE], exits
        )
    if len(analysis.compute_rejection_rates(exits)) == 2:
        figures["rejection"] = draw_rejection_curve(analysis, exits)
    return figures, points


def compute_frontier(
    analysis: ExitAnalysis, rules: Mapping[str, ExitRule], active_rules: ActiveRules
) -> Frontier:
    """Compute the error rate and the audio saved at each threshold of each exit rule."""
    names, sweeps = [name for name in rules if name != PROPOSAL_RULE], []
    for name in names:
        sweep_results = [
            *(exits for _, exits in analysis.sweep_exit_rule(rules[name])),
            analysis.compute_exits(None),
        ]
        sweeps.append(np.array(list(map(analysis.compute_operating_point, sweep_results))))
    operating_points = np.array(
        [
            analysis.compute_operating_point(analysis.compute_exits(active_rules[name]))
            for name in names
        ]
    )
    full_error_rate = float(analysis.full_error_rate)
    return Frontier(
        analysis.metric, full_error_rate, analysis.look_ahead, names, sweeps, operating_points
    )


def draw_calibration(analysis: ExitAnalysis) -> Canvas:
    """Plot the accuracy of each frame's best hypothesis against its confidence."""
    figure = Canvas(500, 460, "Calibration; a dot's area is its share of frames")
    axes = figure.add_axes((0.13, 0.11, 0.83, 0.75), xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    axes.set(
        xlabel="confidence in the leading sentence", ylabel="share of frames where it is right"
    )
    axes.plot([0, 1], [0, 1], color="0.5", linestyle="--", linewidth=1)
    curves = zip(
        analysis.compute_calibration(), ("predictive", "ended"), COLOURS[::-2], strict=True
    )
    for table, label, colour in curves:
        counts, confidence, accuracy = table[:, table[0] > 0]
        axes.plot(confidence, accuracy, color=colour, label=label)
        axes.scatter(
            confidence, accuracy, 6 + 500 * counts / max(counts.sum(), 1), colour, alpha=0.6
        )
    figure.legend(loc=(0.12, 0.87), ncols=2, frameon=False, fontsize=8)
    return figure


def draw_proposal_latency(
    analysis: ExitAnalysis, rule: ExitRule, active_rule: ExitRule | None, exits: ExitResults
) -> Canvas:
    """Plot proposal latency against wasted proposals, for `rule` and for a pause baseline."""
    title = "From the end of speech to the right proposal; dots mark the threshold"
    figure = Canvas(700, 460, title)
    axes = figure.add_axes((0.1, 0.11, 0.87, 0.73), xlabel="wasted proposals per utterance")
    time_unit = "s" if analysis.frame_shift else "frames"
    axes.set_ylabel(f"latency{'' if analysis.is_streamable else ' if causal'} ({time_unit})")
    rules = {"proposing rule": rule} | ({"pause": TrailingBlanks()} if analysis.frame_shift else {})
    for (name, candidate), colour in zip(rules.items(), COLOURS[::2], strict=False):
        sweep_results = [result for _, result in analysis.sweep_proposal_rule(candidate, exits)]
        mean_wasted_counts = [result.wasted_counts.mean() for result in sweep_results]
        lines = zip(
            *(analysis.compute_latencies(result.times).values() for result in sweep_results),
            strict=True,
        )
        for line, style, statistic in zip(lines, "-:", ("median", "90th percentile"), strict=False):
            axes.plot(mean_wasted_counts, line, style, color=colour, label=f"{name}, {statistic}")
    result = analysis.compute_proposals(active_rule, exits)
    for latency in analysis.compute_latencies(result.times).values():
        axes.plot(result.wasted_counts.mean(), latency, "o", color=COLOURS[0])
    axes.set_xlim(0, max(_MIN_WASTE_AXIS_LIMIT, 1.1 * result.wasted_counts.mean()))
    axes.grid(color="0.92")
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc=(0.09, 0.85), ncols=2, frameon=False, fontsize=8)
    return figure


def draw_rejection_curve(analysis: ExitAnalysis, exits: ExitResults) -> Canvas:
    """Plot false accepts against misses, over a range of minimum confidences."""
    figure = Canvas(500, 460, "As the least confidence rises from 0, at the dot")
    axes = figure.add_axes((0.13, 0.11, 0.83, 0.78))
    axes.set(xlabel="commands missed (%)", ylabel="other speech accepted (%)")
    thresholds = np.append(0, np.quantile(exits.confidences, np.linspace(0, 1, 200)))
    points = (
        analysis.compute_rejection_rates(exits, min_confidence) for min_confidence in thresholds
    )
    accepted, missed = 100 * np.array([list(point.values()) for point in points]).T
    axes.plot(missed, accepted, "o-", color=COLOURS[0], markevery=[0])
    axes.set(xlim=(-2, 102), ylim=(-2, 102))
    axes.grid(color="0.92")
    return figure
