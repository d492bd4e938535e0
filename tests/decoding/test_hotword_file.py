"""Hotwords in a file, with a phrase per line and an optional weight."""

import pickle

import pytest
import torch

from lfmmi_plugin import Decoder, GraphCompiler, LFMMIError, RescoringCallback

COMPILER = GraphCompiler.from_texts(["turn on", "turn off", "10:30"])


def test_a_file_equals_the_same_phrases_in_a_mapping(tmp_path):
    path = tmp_path / "hotwords.txt"
    lines = ["# Commands", "run :12", "", "turn off\t: 5.5 ", "fun:-2", "torn", "on 10:30"]
    lines += ["turn on\t5", "off 10:30 \t -.5"]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    expected = {"run": 12, "turn off": 5.5, "fun": -2, "torn": None, "on 10:30": None}
    expected |= {"turn on": 5, "off 10:30": -0.5}
    decoder = Decoder(COMPILER, hotwords=str(path))
    assert decoder.hotwords == Decoder(COMPILER, hotwords=expected).hotwords
    frames = [COMPILER.outputs.index(unit) for unit in "run"]
    weak_scores = torch.eye(COMPILER.num_outputs)[None, frames]
    assert decoder.best_paths(weak_scores, [3])[0].words == ["run"]
    assert Decoder(COMPILER).best_paths(weak_scores, [3])[0].words != ["run"]

    callback = RescoringCallback(hotwords=path)
    path.unlink()
    assert pickle.loads(pickle.dumps(callback)).hotwords == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run :high", "the weight 'high' is not a number"),
        ("run:1,5", "the weight '1,5' is not a number"),
        ("run\t1,5", "the weight '1,5' is not a number"),
        ("run :nan", "The weight of the hotword 'run'"),
        (":3", "must be a word or a phrase"),
        ("zebra", "zebra"),
    ],
)
def test_an_error_names_the_line(tmp_path, line, message):
    (tmp_path / "hotwords.txt").write_text(f"on\n\n{line}\n")
    with pytest.raises(LFMMIError, match=rf"hotwords\.txt:3: .*{message}"):
        Decoder(COMPILER, hotwords=tmp_path / "hotwords.txt")
