"""Forced alignment, word confidences, and the words recognised instead of low-confidence ones.

forced_alignment.py    `align`
hypothesis.py          `Hypothesis`, the result of alignment and decoding
spans.py               the best alignment of one transcript, with alignment_graph.py and viterbi.py
word_confidence.py     the probability that each word is right
greedy_transcript.py   the text of the best unit in each frame
word_scores.py         log P(W | O), split over the words
deferred_scores.py     one utterance, stored until its word scores are requested
low_confidence.py      the lowest-confidence utterances of a corpus
"""
