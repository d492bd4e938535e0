"""The Viterbi beam search behind `Decoder`.

The lexicon, the n-gram, the hotwords and the topology are composed on the fly. A search state is

    s = (LM history, lexicon trie node, hotword state, token, HMM state of that token)

and a *hyp* is a search state at one frame, with the best path that reaches it. Kaldi calls that a
token, but here a token is a unit other than the blank. With x_t the scores of frame t:

    v_0(start) = 0
    v_t(s) = acoustic_scale * x_t(unit(s)) + max over steps r -> s of (v_{t-1}(r) + w(r, s))

A *step* is a transition that consumes one frame. A step within a token, or to a blank, has w = 0.
A step that starts a token has

    w(r, s) = acoustic_scale * (pronunciation score + hotword bonus)
            + lm_scale * (LM score + L(s) - L(r))
            + word_penalty, if it ends a word.

A word's LM score is added at its last token. Until then it is approximated by the *LM look-ahead*
L, the best unigram score of the reachable words. L is 0 at word boundaries, so it cancels along a
path and affects only pruning.

Built once per decoder:
    alphabet.py, prefix_tree.py   the symbols that spell words, and prefix trees over them
    lexicon_trie.py               the lexicon trie, with one arc per token, and L
    search_space.py               selects the vocabulary and the LM, and builds the lexicon trie
    hotwords.py                   the hotword automaton, which can be replaced independently
    search_config.py              all of these in one record, and the terms of w

Run per utterance:
    beam.py                       the recursion and its pruning, which fill a trellis
    top_k_tokens.py               selects the tokens and arcs that a hyp expands
    trellis.py                    stores and prunes hyps and the links between them
    lattice_builder.py            converts the complete trellis to a word lattice

The trellis stores only total scores, and `search_config.compute_step_scores` recomputes their
acoustic and LM parts for the lattice. So add a new term of w both there and in `beam.py`. If the
term can be positive, add it to `max_step_gain` in `beam._expand_frame` too, or paths are pruned
too early.
"""
