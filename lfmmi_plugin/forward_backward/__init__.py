"""The forward-backward algorithm, with total scores after every frame. See docs/internals.md.

State `s` emits `e_t(s) = exp(scores[t, unit(s)])`, and `a(r, s)` is the weight of the arcs from
`r` to `s`. Before frame 0, alpha is 1 in the start state and 0 elsewhere.

    forward    alpha_t(s) = e_t(s) * sum_r alpha_{t-1}(r) * a(r, s)
    total      Z_t = sum_s alpha_t(s) * w(s), for each weighting `w` in `total_scores.py`
    backward   beta_t(s) = sum_q a(s, q) * e_{t+1}(q) * beta_{t+1}(q) + sum_w g_t * w(s) / Z_t
    gradient   d loss / d scores[t, v] = the sum of alpha_t(s) * beta_t(s) over the states of unit v

Here `g_t` is the output gradient, `d loss / d log Z_t`.

`api.py` calls `backends.py`, which selects a backend and wraps its result with `autograd.py`.

    cpu/bigram.py            a smoothed bigram of few tokens, which `bigram.py` detects
    cpu/shared_graph_*.py    any other graph that the batch shares, after `factoring.py`
    cpu/per_utterance.py     per-utterance graphs, such as the numerators
    triton/                  any graph, on an NVIDIA GPU
    k2/                      any graph, with backend="k2"
"""
