"""The search for the best hypothesis: the forward algorithm over a lexicon and a word n-gram.

It sums over paths, where the decoder's Viterbi search maximises, so its weights are posteriors. All
weights in this package are probabilities, not log scores.

A *state* determines the continuations of a path: the LM history, the position within or between
words, and the last token. With `w(r, s)` the transition probability from r to s, and `e_t` the
network's output,

    alpha_t(s) = e_t(s) * sum_r alpha_{t-1}(r) * w(r, s),     scaled so that each frame sums to 1.

Within a word, a state represents all the words that begin with its tokens, and its weight includes
their summed LM probability: the *LM look-ahead*. So `alpha_t(s)` is the posterior of the state.

Paths with different words merge in one state. Each state therefore also tracks its most probable
word *sequences*, each with its contribution to `alpha_t(s)`. The remaining weight has no word
sequence, but still counts in the sum. The cost per frame is thus independent of the duration.

    search_graph.py      builds the search graph, and `normalized_lm.py` its LM
    step.py              processes one frame, over the arcs of `arcs.py`
    commit.py            commits words
    static_graph.py      replaces `step.py` for a grammar without a beam, with precomputed arcs
    states.py            defines a frame's states, and `sequences.py` the word sequences
    buffers.py           allocates both
    cache.py             memoises the LM probabilities
    garbage_model.py     advances the token loop for out-of-grammar speech and pruned paths
    garbage_weights.py   defines that loop
    top_hypotheses.py    finds the two most probable sentences
    streaming_search.py  calls the kernels from Python, and assigns sentence ids
    overload.py          bypasses Numba's type dispatch for those calls
"""
