"""The reliability diagram of word confidences."""

import numpy as np

from .canvas import COLOURS, Canvas

# The bins narrow towards 1, where most words are.
_BIN_EDGES = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99


def plot_reliability(confidences: np.ndarray, is_correct: np.ndarray, nce: float | None) -> Canvas:
    """Plot the fraction of correct words against the mean confidence, in bins of `confidences`."""
    bins = np.unique(np.digitize(confidences, _BIN_EDGES), return_inverse=True)[1]
    counts = np.bincount(bins)
    means, accuracies = (np.bincount(bins, values) / counts for values in (confidences, is_correct))
    title = f"Confidences of {len(confidences):,} decoded words"
    figure = Canvas(560, 420, title if nce is None else f"{title}: NCE {nce:.2f}")
    axes = figure.add_axes(
        (0.12, 0.12, 0.85, 0.78),
        xlim=(-0.03, 1.03),
        ylim=(-0.05, 1.08),
        xlabel="confidence; a dot's area is its number of words",
        ylabel="fraction of correct words",
    )
    axes.plot([0, 1], [0, 1], color="0.5", linestyle="--", linewidth=1)
    axes.plot(means, accuracies, color=COLOURS[0])
    axes.scatter(means, accuracies, 6 + 500 * counts / counts.sum(), COLOURS[0], alpha=0.6)
    tooltips = (
        f"{count:,} words at {mean:.1%}: {accuracy:.1%} correct"
        for count, mean, accuracy in zip(counts, means, accuracies, strict=True)
    )
    figure.add_x_axis_tooltips(axes, means, tooltips)
    return figure
