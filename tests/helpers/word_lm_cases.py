"""Tiny word-level compilers, each with its oracle."""

import itertools
import random

import torch
from oracles import BackoffLMOracle, SpellingOracle, compute_alignment_weights, generate_random_arpa

from lfmmi_plugin import GraphCompiler, Lexicon, NgramLM

# The cases: a word that is a prefix of another, homophones, a repeated token, and pronunciation
# variants.
SPELLINGS = {
    "w": {("a",): 1.0},
    "x": {("a", "b"): 0.75, ("b",): 0.25},
    "y": {("a", "b"): 1.0},
    "z": {("b", "b"): 0.5, ("b", "b", "a"): 0.5},
}
LEXICON = Lexicon(
    {word: list(variants) for word, variants in SPELLINGS.items()},
    probabilities={
        word: [2 * p for p in variants.values()] for word, variants in SPELLINGS.items()
    },
)


def enumerate_sentences(max_length):
    return [s for n in range(max_length + 1) for s in itertools.product(SPELLINGS, repeat=n)]


class WordLMCase:
    """A random case, whose `seed` selects the topology, silence, the end token and the LM type."""

    def __init__(self, seed, directory, frame_count=4):
        rng = random.Random(seed)
        self.topology = ["ctc", "hmm", "chain"][seed % 3]
        self.is_grammar, has_silence, has_end_token = (seed // 3 >> i & 1 for i in range(3))
        options = {
            "topology": self.topology,
            "silence": "S" if has_silence else None,
            "end_token": bool(has_end_token),
        }
        if self.is_grammar:
            weights = {
                s: rng.uniform(1, 3)
                for s in [("w",), ("w", "w"), *rng.sample(enumerate_sentences(3), 6)]
            }
            self.sentences = list(weights)
            grammar = {" ".join(words): weight for words, weight in weights.items()}
            self.compiler = GraphCompiler.from_grammar(grammar, lexicon=LEXICON, **options)

            def compute_word_probability(words, word):
                def compute_prefix_mass(prefix):
                    return sum(
                        p for s, p in weights.items() if (*s, "</s>")[: len(prefix)] == prefix
                    )

                return compute_prefix_mass((*words, word)) / (
                    compute_prefix_mass(tuple(words)) or 1
                )
        else:
            self.sentences = enumerate_sentences(3)
            path = directory / "words.arpa"
            path.write_text(
                generate_random_arpa(rng, [*SPELLINGS, "unused"], order=rng.randint(1, 3))
            )
            self.compiler = GraphCompiler.from_word_lm(
                NgramLM.from_arpa(path), lexicon=LEXICON, **options
            )
            lm, normalizers = BackoffLMOracle(path.read_text()), {}

            def compute_word_probability(words, word):
                history = ("<s>", *words)[-2:]
                if history not in normalizers:
                    normalizers[history] = sum(
                        lm.compute_probability(history, w) for w in [*SPELLINGS, "</s>"]
                    )
                return lm.compute_probability(history, word) / normalizers[history]

        self.oracle = SpellingOracle(
            compute_word_probability,
            SPELLINGS,
            options["silence"],
            "<eou>" if has_end_token else None,
        )
        tokens = ["a", "b"] + ["S"] * has_silence + ["<eou>"] * has_end_token
        first_index, outputs_per_token = {"ctc": (1, 1), "hmm": (0, 1), "chain": (0, 2)}[
            self.topology
        ]
        self.unit_indices = {
            token: first_index + outputs_per_token * i for i, token in enumerate(tokens)
        }
        generator = torch.Generator().manual_seed(seed)
        self.scores = (
            2
            * torch.randn(
                frame_count, first_index + outputs_per_token * len(tokens), generator=generator
            ).double()
        )

    def compute_expected_curves(self, frame_count, sentences):
        acoustic = compute_alignment_weights(
            self.scores[:frame_count].tolist(), self.topology, self.unit_indices
        )
        return self.oracle.compute_curves(acoustic, sentences)
