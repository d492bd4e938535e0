"""Evaluation of exit rules and proposals on a set of utterances: latency saved and errors added.

`evaluator.py` traces each utterance once. `analysis.py` then applies any rule to those traces, and
tunes thresholds with the statistical tests of `risk_control.py`.
"""
