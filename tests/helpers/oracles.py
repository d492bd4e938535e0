"""Slow reference implementations that share no code with the package."""

import itertools
import math
from collections import defaultdict

import torch


def compute_log(x):
    return math.log(x) if x > 0 else -math.inf


def assert_values_close(actual, expected):
    """Assert equality within the documented tolerance for total scores and curves."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.detach(), expected.detach(), atol=1e-3, rtol=1e-5)


def assert_gradients_close(actual, expected):
    """Assert equality within the documented tolerance for gradients."""
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-4, rtol=1e-4)


def assert_nearly_equal(actual, expected):
    """Assert equality up to rounding error, for small float64 cases."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.detach(), expected, atol=1e-6, rtol=0)


class BackoffLMOracle:
    """The standard back-off recursion over the lines of an ARPA text, in probabilities."""

    def __init__(self, text):
        self.ngrams, self.order = {}, 0
        for fields in map(str.split, text.splitlines()):
            if len(fields) == 1 and fields[0].endswith("-grams:"):
                self.order += 1
            elif self.order and len(fields) > 1:
                words, backoff_fields = fields[1 : self.order + 1], fields[self.order + 1 :] or [0]
                self.ngrams[tuple(words)] = 10 ** float(fields[0]), 10 ** float(backoff_fields[0])

    def compute_probability(self, history, word):
        history = tuple(history)[max(0, len(history) - self.order + 1) :]
        if (*history, word) in self.ngrams:
            return self.ngrams[(*history, word)][0]
        return self.ngrams.get(history, (0, 1))[1] * self.compute_probability(history[1:], word)

    def compute_prefix_probability(self, words, vocabulary=None):
        """Return the probability of the prefix `words`, renormalised over `vocabulary` if set."""
        result = 1.0
        for i, word in enumerate(words):
            history = ["<s>", *words[:i]]
            result *= self.compute_probability(history, word)
            if vocabulary:
                result /= sum(
                    self.compute_probability(history, other) for other in [*vocabulary, "</s>"]
                )
        return result


def generate_random_arpa(rng, words, order, density=0.4):
    """Return an unnormalised ARPA text with missing histories and suffixes, and back-offs > 1."""
    sections = []
    for n in range(1, order + 1):
        lines = []
        for ngram in itertools.product(["<s>", "</s>", *words], repeat=n):
            is_valid = "<s>" not in ngram[1:] and "</s>" not in ngram[:-1]
            if n == 1 or (is_valid and rng.random() < density):
                backoff = f"{rng.uniform(-1, 0.3):.4f}" if n < order and rng.random() < 0.7 else ""
                lines.append(f"{rng.uniform(-1.5, -0.1):.4f}\t{' '.join(ngram)}\t{backoff}\n")
        sections.append(lines)
    header = "".join(f"ngram {n}={len(lines)}\n" for n, lines in enumerate(sections, 1))
    body = "".join(f"\n\\{n}-grams:\n{''.join(lines)}" for n, lines in enumerate(sections, 1))
    return f"\\data\\\n{header}{body}\n\\end\\\n"


def enumerate_ctc_paths(frames, units):
    """Yield the token sequence and the score of every labelling of `frames`."""
    for path in itertools.product(range(len(units)), repeat=len(frames)):
        tokens = tuple(units[unit] for unit, _ in itertools.groupby(path) if unit)
        yield tokens, sum(frame[unit] for frame, unit in zip(frames, path, strict=True))


def enumerate_token_sequences(pronunciations, words):
    choices = itertools.product(*(pronunciations[word] for word in words))
    return {tuple(itertools.chain(*choice)) for choice in choices}


def enumerate_curves(frames, units, lm, spellings):
    """Compute `ended`, `on_track` and `predictive` by their definitions, as lists over time."""
    prefixes = {spelling[:i] for spelling in spellings for i in range(len(spelling) + 1)}

    def compute_prefix_mass(tokens):
        return lm.compute_prefix_probability(tokens, units[1:])

    def compute_sentence_mass(tokens):
        return compute_prefix_mass((*tokens, "</s>"))

    curves = []
    for t in range(1, len(frames) + 1):
        acoustic = defaultdict(float)
        for tokens, score in enumerate_ctc_paths(frames[:t], units):
            acoustic[tokens] += math.exp(score)
        all_ended = sum(compute_sentence_mass(u) * weight for u, weight in acoustic.items())
        all_ongoing = sum(compute_prefix_mass(u) * weight for u, weight in acoustic.items())
        ended = sum(compute_sentence_mass(w) * acoustic[w] for w in spellings)
        on_track = sum(compute_prefix_mass(u) * acoustic[u] for u in prefixes)
        predictive = sum(
            compute_sentence_mass(w) * acoustic[w[:i]] for w in spellings for i in range(len(w) + 1)
        )
        curves.append((ended / all_ended, on_track / all_ongoing, predictive / all_ongoing))
    return [[compute_log(p) for p in curve] for curve in zip(*curves, strict=True)]


def _compute_grouped_logsumexp(values, groups, group_count):
    """Return the log-sum-exp of `values` per group, with zero gradient where it is -inf."""
    maxima = values.new_full((group_count,), -math.inf).scatter_reduce(
        0, groups, values.detach(), "amax"
    )
    is_empty = maxima == -math.inf
    maxima = maxima.masked_fill(is_empty, 0.0)
    sums = values.new_zeros(group_count).index_add(0, groups, (values - maxima[groups]).exp())
    return (sums.masked_fill(is_empty, 1.0).log() + maxima).masked_fill(is_empty, -math.inf)


def compute_forward_scores(frames, arcs, final_weights, start=0):
    """Run the forward algorithm in float64 logs, and return (R, T) total scores.

    Each of the R `final_weights` maps states to final scores.
    """
    src, dst, unit = (torch.tensor([arc[i] for arc in arcs], dtype=torch.long) for i in range(3))
    weight = torch.tensor([arc[3] for arc in arcs], dtype=torch.float64)
    state_count = max([start, *src.tolist(), *dst.tolist()]) + 1
    table = [
        [finals.get(state, -math.inf) for state in range(state_count)] for finals in final_weights
    ]
    table = torch.tensor(table, dtype=torch.float64)
    rows = torch.arange(len(final_weights)).repeat_interleave(state_count)
    alpha = torch.full((state_count,), -math.inf, dtype=torch.float64)
    alpha[start] = 0.0
    frame_totals = []
    for frame in frames.double().unbind():
        alpha = _compute_grouped_logsumexp(alpha[src] + weight + frame[unit], dst, state_count)
        frame_totals.append(
            _compute_grouped_logsumexp((table + alpha).flatten(), rows, len(final_weights))
        )
    return torch.stack(frame_totals, dim=1)


def make_all_states_final(arcs):
    """Return the final weights of `ongoing`: score 0 for every state that an arc enters."""
    return {arc[1]: 0.0 for arc in arcs}


def compute_bigram_curves(frames, units, lm, tokens):
    """Return the (3, T) curves of `tokens`, from explicitly constructed CTC graphs."""
    names = ["<s>", *units[1:]]

    def compute_bigram_score(previous_token, token):
        mass = sum(
            lm.compute_probability([previous_token], other) for other in [*units[1:], "</s>"]
        )
        return math.log(lm.compute_probability([previous_token], token) / mass)

    def build_ctc_arcs(labels, links):
        """Return CTC arcs in which node n has the states 2n (token) and 2n + 1 (blank)."""
        arcs = [(2 * n + i, 2 * n + 1, 0, 0.0) for n in range(len(labels)) for i in (0, 1)]
        arcs += [(2 * n, 2 * n, names.index(x), 0.0) for n, x in enumerate(labels) if n]
        for p, q in links:
            for hmm_state in (1,) if labels[p] == labels[q] else (0, 1):
                weight = compute_bigram_score(labels[p], labels[q])
                arcs.append((2 * p + hmm_state, 2 * q, names.index(labels[q]), weight))
        return arcs

    denominator_arcs = build_ctc_arcs(
        names, itertools.product(range(len(names)), range(1, len(names)))
    )
    finals = {s: compute_bigram_score(names[s // 2], "</s>") for s in range(2 * len(names))}
    denominator = compute_forward_scores(
        frames, denominator_arcs, [finals, make_all_states_final(denominator_arcs)]
    )

    labels = ["<s>", *tokens]
    numerator_arcs = build_ctc_arcs(labels, itertools.pairwise(range(len(labels))))
    token_scores = [compute_bigram_score(*pair) for pair in itertools.pairwise([*labels, "</s>"])]
    completions = {s: sum(token_scores[s // 2 :]) for s in range(2 * len(labels))}
    finals = {s: completions[s] for s in list(completions)[-2:]}
    return (
        compute_forward_scores(
            frames, numerator_arcs, [finals, make_all_states_final(numerator_arcs), completions]
        )
        - denominator[[0, 1, 1]]
    )


def compute_alignment_weights(frames, topology, unit_indices, blank=0):
    """Return A_t(u): the acoustic weight of each token sequence, summed over its alignments.

    `unit_indices` maps each token to its unit index, or with "chain" to the first of its two.
    """
    paths = {((), None): 1.0}  # keyed by (token prefix, whether the last frame was a blank)
    for frame in frames:
        extended_paths = defaultdict(float)
        for (tokens, after_blank), weight in paths.items():
            if topology == "ctc":
                extended_paths[tokens, True] += weight * math.exp(frame[blank])
            if tokens and not after_blank:
                self_loop_index = unit_indices[tokens[-1]] + (topology == "chain")
                extended_paths[tokens, False] += weight * math.exp(frame[self_loop_index])
            for token, unit_index in unit_indices.items():
                if topology != "ctc" or after_blank or tokens[-1:] != (token,):
                    extended_paths[(*tokens, token), False] += weight * math.exp(frame[unit_index])
        paths = extended_paths
    weights = defaultdict(float)
    for (tokens, _), weight in paths.items():
        weights[tokens] += weight
    return weights


class SpellingOracle:
    """P(W) P(spelling | W) by the definitions, for sentences of any length.

    `word_probability(words, word)` is the LM. `spellings` maps words to {units: probability}.
    """

    def __init__(self, word_probability, spellings, silence=None, end=None):
        self.word_probability, self.end_tokens = word_probability, (end,) if end else ()
        self.silence_probabilities = {(): 0.5, (silence,): 0.5} if silence else {(): 1.0}
        self.spellings = {
            word: self._concatenate_distributions(variants, self.silence_probabilities)
            for word, variants in spellings.items()
        }

    @staticmethod
    def _concatenate_distributions(prefixes, suffixes):
        distribution = defaultdict(float)
        for (a, p), (b, q) in itertools.product(prefixes.items(), suffixes.items()):
            distribution[a + b] += p * q
        return distribution

    def enumerate_spellings(self, words):
        """Return the joint probability of the sentence `words` and each of its spellings."""
        spellings = self.silence_probabilities
        for i, word in enumerate([*words, "</s>"]):
            choices = {self.end_tokens: 1.0} if i == len(words) else self.spellings[word]
            p = self.word_probability(words[:i], word)
            spellings = self._concatenate_distributions(
                spellings, {u: p * q for u, q in choices.items()}
            )
        return spellings

    def compute_prefix_masses(self, tokens):
        """Return the mass of the spellings that start with `tokens`, and of those equal to it."""
        prefix_mass = sentence_mass = 0.0
        pending = [((), u, p) for u, p in self.silence_probabilities.items()]
        while pending:
            words, u, p = pending.pop()
            if not p or u[: len(tokens)] != tokens[: len(u)]:
                continue
            end_mass = p * self.word_probability(words, "</s>")
            sentence_mass += end_mass * (u + self.end_tokens == tokens)
            if len(u) >= len(tokens):
                prefix_mass += p
                continue
            prefix_mass += end_mass * (u + self.end_tokens == tokens)
            for word, choices in self.spellings.items():
                word_mass = p * self.word_probability(words, word)
                pending += [((*words, word), u + v, word_mass * q) for v, q in choices.items()]
        return prefix_mass, sentence_mass

    def compute_curves(self, acoustic, sentences):
        """Return each sentence's `ended`, `on_track` and `predictive` probabilities, given A_t."""
        masses = {u: self.compute_prefix_masses(u) for u in acoustic}
        ongoing, ended = (sum(masses[u][i] * a for u, a in acoustic.items()) for i in (0, 1))
        curves = {}
        for words in sentences:
            spellings = self.enumerate_spellings(words)
            prefixes = {u[:i] for u in spellings for i in range(len(u) + 1)} & acoustic.keys()
            prefix_weights = {
                u: sum(acoustic.get(u[:i], 0) for i in range(len(u) + 1)) for u in spellings
            }
            curves[words] = (
                sum(p * acoustic.get(u, 0) for u, p in spellings.items()) / (ended or 1),
                sum(masses[u][0] * acoustic[u] for u in prefixes) / ongoing,
                sum(p * prefix_weights[u] for u, p in spellings.items()) / ongoing,
            )
        return curves
