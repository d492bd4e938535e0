"""The figure of one utterance, for sentences of any length and script."""

import itertools
import pickle
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from synthetic_scores import create_spike_scores

from lfmmi_plugin import GraphCompiler, LFMMILoss
from lfmmi_plugin.visualization.canvas import Canvas
from lfmmi_plugin.visualization.page import render_utterance_table
from lfmmi_plugin.visualization.records import decode_record

pytestmark = pytest.mark.filterwarnings("ignore:Glyph .* missing")

SCRIPTS = {
    "latin": ["A", "I", "WWWWW", "INCOMPREHENSIBILITIES", "$x^$", "<b>&amp;", "OF"],
    "cyrillic": ["и", "щёки", "достопримечательность"],
    "arabic": ["في", "المستشفيات", "و"],
    "chinese": list("你好世界很大"),
}


def plot_random_utterance(script, num_words, error_indices):
    rng, choices = random.Random(num_words), SCRIPTS[script]
    words, space = rng.choices(choices, k=num_words), " " * (script != "chinese")
    recognized_words = [
        rng.choice([x for x in choices if x != w]) if i in error_indices else w
        for i, w in enumerate(words)
    ]
    compiler = GraphCompiler.from_texts([space.join(choices), space.join(words)])
    scores, lengths = create_spike_scores(compiler, space.join(recognized_words) + "_" * 30)
    result = LFMMILoss(compiler, frame_shift=0.02)(scores, lengths, [space.join(words)])
    return result.curves.plot(), result.word_scores()


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("num_words", [1, 9, 60])
def test_all_labels_are_drawn_without_overlap(script, num_words):
    figure, words = plot_random_utterance(script, num_words, error_indices={0, 30, 59})
    renderer = FigureCanvasAgg(figure).get_renderer()
    labels = figure.axes[0].texts
    actual = [
        label.get_text() for label in labels if not re.fullmatch(r"[\d.]+ s", label.get_text())
    ]
    expected = []
    for word_score in words:
        expected += [word_score.word or "[missing]"] + [word_score.heard or "[nothing]"] * (
            word_score.confidence < 0.5
        )
    assert [x.rstrip("…") for x in actual] == [x[:40] for x in expected]
    assert len(expected) > num_words

    boxes = [x.get_window_extent(renderer) for x in [*labels, *figure.texts, *figure.legends]]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.get_points())


def test_long_transcript_shows_lowest_scoring_lines():
    figure, words = plot_random_utterance("cyrillic", 400, error_indices={390})
    labels = [label.get_text() for label in figure.axes[0].texts]
    lowest_word = min(words, key=lambda word_score: word_score.score)
    assert len(labels) < 200
    assert (
        lowest_word.word or "[missing]",
        lowest_word.heard or "[nothing]",
    ) in itertools.pairwise(labels)


def test_svg_escapes_markup_and_keeps_text_elements():
    figure, words = plot_random_utterance("latin", 30, error_indices=())
    svg = ElementTree.fromstring(figure.render_svg())
    assert (
        {"<b>&amp;", "$x^$"}
        <= {word_score.word for word_score in words}
        <= {x.text for x in svg.iter()}
    )
    assert any(x.get("data-tip", "").startswith("<b>&amp;, ") for x in svg.iter())


def test_tooltip_texts_are_lazy_and_picklable():
    consumed_texts = []
    figure = Canvas(200, 100, "")
    texts = (consumed_texts.append(text) or text for text in ["left", "right"])
    figure.add_x_axis_tooltips(figure.add_subplot(), np.array([0.2, 0.8]), texts)
    figure.render_png()
    assert not consumed_texts
    for canvas in pickle.loads(pickle.dumps(figure)), figure, figure:
        assert re.findall('data-tip="(.*?)"', canvas.render_svg()) == ["left", "right"]


def test_a_record_of_format_1_keeps_its_confidences():
    """Release f38dc17 wrote the file. Its confidences were the exponentials of the scores."""
    blob = (Path(__file__).parents[1] / "stored/tab_record_format_1.bin").read_bytes()
    (utterance,) = decode_record(blob).utterances
    assert [(x.word, x.heard) for x in utterance.words] == [("go", "go"), ("no", "on")]
    assert [x.confidence for x in utterance.words] == pytest.approx([1, np.exp(-3)])
    assert "go <mark" in render_utterance_table([utterance])
