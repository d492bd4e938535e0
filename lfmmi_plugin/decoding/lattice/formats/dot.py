"""Graphviz (DOT) output for lattices."""

import math

import numpy as np

from ..table import ArcTable


def to_dot(table: ArcTable, posteriors: np.ndarray, best_path: np.ndarray) -> str:
    """Return DOT source. Line width increases with the posterior, and `best_path` is coloured."""
    lines = ["digraph lattice {", "  rankdir=LR;", "  node [shape=circle, fontsize=10];"]
    for node, time in enumerate(table.times.tolist()):
        shape = ", shape=doublecircle" if node == len(table.times) - 1 else ""
        name = node if math.isnan(time) else format(time, "g")
        lines.append(f'  {node} [label="{name}"{shape}];')
    on_best_path = set(best_path.tolist())
    for arc, (src, dst, label, am, lm) in enumerate(table.iterate_arcs()):
        posterior = posteriors[arc]
        word = table.labels[label].replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        colour = ', color="#0072b2"' if arc in on_best_path else ""
        text = f"{word}\\na={am:.2f} l={lm:.2f} p={posterior:.2f}"
        attributes = f'label="{text}", penwidth={0.5 + 2.5 * posterior:.2f}{colour}'
        lines.append(f"  {src} -> {dst} [{attributes}];")
    return "\n".join([*lines, "}\n"])
