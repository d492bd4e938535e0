"""HTML for the TensorBoard tab and for the report of `lfmmi-eval`. All input text is escaped."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files

from . import curves, tables
from .canvas import Canvas, compute_score_colour
from .records import Utterance
from .tables import is_error_rate

# The number of utterances in a report that get a figure. Each figure takes about 0.1 s to render.
_MAX_REPORT_FIGURES = 20
_COLUMN_HEADERS = (
    "Utterance",
    "Confidence",
    "Word",
    "Heard",
    "From",
    "To",
    "log P(W|O)",
    "Transcript",
)
_NUMERIC_COLUMNS = 1, 4, 5, 6  # indices into `_COLUMN_HEADERS`

# A report stores each figure in a <template>, which is cloned when its table row is clicked.
_REPORT_SCRIPT = """
installEventHandlers((name, cell) => {
  const template = [...document.querySelectorAll("template")].find((x) => x.dataset.of === name);
  cell.append(template?.content.cloneNode(true) ?? "Only the first utterances have a figure.");
});
"""


def read_asset(name: str) -> str:
    """Read the script or style sheet at the path `name`, relative to this package's directory."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def render_figures(figures: Iterable[Canvas | str]) -> str:
    """Render `figures` side by side. A string is a placeholder message for a missing figure."""
    elements = (
        render_paragraph(figure) if isinstance(figure, str) else f"<div>{figure.render_svg()}</div>"
        for figure in figures
    )
    return f'<div class="figures">{"".join(elements)}</div>'


def render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def render_results_table(
    title: str, runs: Mapping[str, Mapping[str, float]], *, is_open: bool
) -> str:
    """Render a table with a row per scalar and a column per run. Error rates come first."""
    tags = sorted(
        {tag for run in runs.values() for tag in run}, key=lambda x: (not is_error_rate(x), x)
    )
    rows = ["".join(f"<th>{escape(name)}</th>" for name in ["", *runs])]
    for tag in tags:
        format_spec = ".2%" if is_error_rate(tag) else ".5g"
        values = (format(run[tag], format_spec) if tag in run else "" for run in runs.values())
        rows.append(
            f"<td>{escape(tag)}</td>" + "".join(f'<td class="number">{x}</td>' for x in values)
        )
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    opening_tags = f'<details id="results"{" open" * is_open}><summary>{escape(title)}</summary>'
    return f"{opening_tags}<table>{table}</table></details>"


def render_utterance_table(utterances: Sequence[Utterance]) -> str:
    """Render the sortable table of `utterances`, which must be sorted by ascending confidence."""
    header_cells = "".join(
        f'<th tabindex="0" data-sorts="{"numbers" if i in _NUMERIC_COLUMNS else "text"}"'
        + ' aria-sort="ascending"' * (i == 1)
        + f">{heading}</th>"
        for i, heading in enumerate(_COLUMN_HEADERS)
    )
    rows = []
    for utterance, (name, _, *values, _, confidence) in zip(
        utterances, tables.build_low_confidence_table(utterances).rows, strict=True
    ):
        cells = "".join(
            _render_number_cell(value) if i in _NUMERIC_COLUMNS else _render_text_cell(value)
            for i, value in enumerate([name, confidence, *values])
        )
        opening_tag = f'<tr tabindex="0" data-name="{escape(utterance.name)}">'
        rows.append(f'{opening_tag}{cells}<td dir="auto">{_render_transcript(utterance)}</td></tr>')
    return (
        "<h2>The lowest-confidence transcripts. Click one to see its curves.</h2>"
        f'<table id="utterances"><thead><tr>{header_cells}</tr></thead>'
        f"<tbody>{''.join(rows)}</table>"
    )


def _render_number_cell(value: float | None) -> str:
    text = "" if value is None else f"{value:.2f}"
    sort_value = value if value is not None and value > -math.inf else "-Infinity"
    return f'<td class="number" data-value="{sort_value}">{text}</td>'


def _render_text_cell(value: str | None) -> str:
    return f'<td dir="auto">{escape(value or "")}</td>'


def _render_transcript(utterance: Utterance) -> str:
    """Render the user's text of `utterance`, with its low-confidence words highlighted."""
    text, position = unicodedata.normalize("NFC", utterance.text), 0
    parts: list[str] = []
    for word_score in utterance.words:
        # The text can also have punctuation and tags, and in some scripts no spaces.
        word, start = word_score.word, position
        if word and (match := re.compile(rf"(?<!\S){re.escape(word)}(?!\S)").search(text, start)):
            start = match.start()
        elif word and (start := text.find(word, position)) < 0:
            continue
        content = escape(word)
        if word_score.has_low_confidence:
            tooltip = escape(tables.format_word_score(word_score, utterance.unit))
            content = (
                f'<mark style="background: {compute_score_colour(word_score.log_confidence)}" '
                f'data-tip="{tooltip}">{content or tables.MISSING_WORD_LABEL}</mark>'
            )
        parts += escape(text[position:start]), content if word else f" {content} "
        position = start + len(word)
    return "".join([*parts, escape(text[position:])]).strip()


def render_report(
    title: str,
    scalars: Mapping[str, float],
    figures: Sequence[Canvas],
    utterances: Sequence[Utterance],
) -> str:
    """Render a complete, self-contained HTML page."""
    templates = (
        f'<template data-of="{escape(utterance.name)}">'
        f"{curves.plot_utterance(utterance).render_svg()}</template>"
        for utterance in utterances[:_MAX_REPORT_FIGURES]
    )
    elements = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
        f"<style>{read_asset('page.css')}</style><body><h1>{escape(title)}</h1>",
        render_figures(figures),
        render_results_table("Results", {"": scalars}, is_open=True),
        render_utterance_table(utterances) if utterances else "",
        *templates,
        f'<script type="module">{read_asset("page.js")}{_REPORT_SCRIPT}</script></body></html>',
    ]
    return "\n".join(elements)
