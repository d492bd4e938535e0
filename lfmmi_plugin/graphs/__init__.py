"""Weighted graphs, and the compiler that builds numerators and denominators.

Every graph is built in two stages, and `Graph` represents both. In a *token graph* each transition
consumes a token and carries the LM weight. A topology then expands it into a *frame graph*, in
which each transition consumes a frame and is labelled with a unit index. `compiler.py` runs the
stages:

                    with a token LM       with a word LM or a grammar
    1. LM           token_model.py        token_model.py, with words as tokens
    2. denominator  denominator.py        denominator.py, then word_model.py spells each word
       numerator    numerator.py          numerator.py, then word_numerator.py weights it
    3. separators   included in step 2    separators.py
    4. topology     topology.py           topology.py, with repeats.py

`token_numerators.py` encodes transcripts for `numerator.py`, which builds all graphs of a batch in
one call, as the flat arrays of `batch.py`.

`token_table.py` numbers the tokens, including silence and the end token. `transcripts.py` derives a
lexicon and a token LM from training transcripts. `graph.py` defines `Graph`, `arcs.py` has the
array operations on its arcs, and `openfst.py` reads OpenFst files.
"""
