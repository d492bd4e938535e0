"""Decoding of network scores to words, and evaluation of the results.

decoder.py, search/              the beam search through a lexicon and an n-gram
lattice/                         word lattices, their algorithms and their file formats
two_pass.py                      beam search followed by rescoring
greedy.py                        greedy decoding
candidates.py, total_scores.py   LF-MMI scores of candidate texts
evaluation/, outputs.py          error rates and result files
"""
