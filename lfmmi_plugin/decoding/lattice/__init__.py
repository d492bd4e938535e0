"""Word lattices. Nothing here imports torch, so that `lfmmi-lattice` starts quickly.

lattice.py      the public `Lattice` class, which delegates to the other modules
table.py        the arc arrays and the scales
paths.py        forward and backward scores, the best path, n-best lists and the oracle
posteriors.py   arc posteriors, word posteriors and pruning
confidence.py   the calibrated word confidences of a decoder's lattices
expansion.py    rescoring with an n-gram
scorers.py      the interface of user-supplied sentence scorers
formats/        HTK's SLF, Kaldi's archives and Graphviz
command/        `lfmmi-lattice`
"""
