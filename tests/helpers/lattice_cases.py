"""Small lattices, and their files."""

import random
from pathlib import Path

from lfmmi_plugin import Lattice

SCALES = {"acoustic_scale": 0.7, "lm_scale": 1.6, "word_penalty": -0.4}


BACKOFF_ARPA = """\\data\\
ngram 1=4
ngram 2=1
\\1-grams:
-99 <s>
-1 </s>
-0.69897 a
-0.15490 b -0.69897
\\2-grams:
-0.09691 b </s>
\\end\\
"""


def generate_random_arcs(seed, labels=("a", "b", "ab", "!NULL")):
    """Return the shuffled arcs of a random lattice from node 50 to node 51, with one dead end."""
    rng = random.Random(seed)
    nodes = [50, *rng.sample(range(50), rng.randint(0, 5)), 51]
    links = [(i, i + 1) for i in range(len(nodes) - 1)]
    links += [sorted(rng.sample(range(len(nodes)), 2)) for _ in range(rng.randint(0, 10))]
    arcs = [
        (nodes[p], nodes[q], rng.choice(labels), rng.gauss(0, 2), -rng.random()) for p, q in links
    ]
    return rng.sample([*arcs, (50, 99, "a", 9.0, 0.0)], len(arcs) + 1)


def build_lattice(arcs):
    return Lattice.from_arcs(arcs, start=50, end=51)


def enumerate_paths(arcs, node, end):
    if node == end:
        return [()]
    return [
        (arc, *suffix)
        for arc in arcs
        if arc[0] == node
        for suffix in enumerate_paths(arcs, arc[1], end)
    ]


def enumerate_lattice_paths(lattice):
    return enumerate_paths(lattice.arcs, 0, lattice.num_nodes - 1)


SLF_WORDS_ON_LINKS = """VERSION=1.0
UTTERANCE=utt
lmscale=2.0 wdpenalty=-1.0
N=3 L=3
I=0 t=0.0
I=1 t=0.5
I=2 t=0.9
J=0 S=0 E=1 W=b a=-2.0 l=-1.0
J=1 S=0 E=1 W=a a=-0.5 l=-2.0
J=2 S=1 E=2 W=a a=-3.0 l=-0.5
"""


SLF_WORDS_ON_NODES = """# written by hand
UTTERANCE="utt" lmscale=2 wdpenalty=-1 tscale=0.01
start=7 end=3
NODES=4 LINKS=4
I=3 time=90 WORD=a
I=7 time=0 WORD=!NULL
I=5 time=50 WORD=a
I=4 time=50 WORD=b
J=0 START=7 END=4 acoustic=-1.5 r=-0.5 language=-1 i=1,2
J=1 START=7 END=5 acoustic=-5E-1 language=-2
J=2 START=4 END=3 acoustic=-3 language=-.5 d=:x,0.1:
J=3 START=5 END=3 acoustic=-3 language=-.5
"""


KALDI_LATTICE = "utt\n0 1 2 1,2,7_7_7_7_7\n0 1 1 2,0.5,8_8_8_8_8\n1 2 1 0.5,1,9_9_9_9\n2 0,2,\n\n"


WORD_SYMBOL_TABLE = "<eps> 0\na 1\nb 2\n"


def summarise_nbest(lattice):
    return [
        (hyp.words, hyp.times, round(hyp.am_score, 6), round(hyp.lm_score, 6))
        for hyp in lattice.nbest(9)
    ]


EXPECTED_NBEST = [
    (["b", "a"], [(0, 0.5), (0.5, 0.9)], -5.0, -1.5),
    (["a", "a"], [(0, 0.5), (0.5, 0.9)], -3.5, -2.5),
]


STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


TEXT_ARCHIVE, COMPACT_ARCHIVE, FRAME_LEVEL_ARCHIVE = (
    (STORED_DIRECTORY / f"kaldi_{name}").read_bytes()
    for name in ("lattices.txt", "compact.ark", "by_frame.ark")
)
