"""Figures, tables and HTML pages, shared by the callbacks, the TensorBoard tab and the report.

records.py            the displayed data, and its serialization
canvas.py             a matplotlib figure that renders to PNG, or to SVG with tooltips
transcript_plot.py    the layout and drawing of a transcript's words
curves.py             the figures of one utterance and of a set of utterances
error_rate_plots.py   the error rate over training, the LM scale sweep and the early-exit frontier
tables.py             the table of low-confidence transcripts
page.py               HTML for the report of `lfmmi-eval` and for the tab
tensorboard_tab/      the TensorBoard tab

Nothing here imports torch, so that TensorBoard starts quickly.
"""
