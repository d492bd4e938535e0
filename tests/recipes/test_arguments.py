"""Paths on the command line, as a shell passes them, and Hydra's own syntax."""

import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from recipe_cases import TINY_OVERRIDES

from lfmmi_plugin.recipes.cli import evaluate, train
from lfmmi_plugin.recipes.cli.arguments import quote_overrides
from lfmmi_plugin.recipes.cli.schema import list_path_options

NAMES = [
    *("réunion (1).flac", "录音.wav", "take(1)", "a,b", "Smith, J. [draft]", "[draft]", "{x}"),
    *("epoch=3-wer=0.1.ckpt", "it's", 'say "hi"', "$5 & up!", "a]", "2024", "1e-3", "~draft #1;"),
]


def compose_arguments(*arguments):
    """Return the config that Hydra's parser reads from the quoted `arguments`."""
    config, quoted = OmegaConf.create(), quote_overrides(arguments, list_path_options("eval"))
    for override in OverridesParser.create().parse_overrides(quoted):
        OmegaConf.update(config, override.key_or_group, override.value())
    return config


@pytest.mark.parametrize("name", NAMES)
def test_a_new_or_existing_path_is_unchanged(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert compose_arguments(f"out={name}").out == name
    (tmp_path / name).touch()
    config = compose_arguments(f"audio={name}", f"decode.lm=./{name}")
    assert (config.audio, config.decode.lm) == (name, f"./{name}")


def test_an_existing_file_takes_precedence_over_hydra_syntax(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "'quoted'", "${out}.wav", r"a\ b", "int(1)", " padded ", "3", "null":
        (tmp_path / name).touch()
    for name in "'quoted'", "${out}.wav", r"a\ b", "int(1)", " padded ":
        assert compose_arguments(f"audio={name}").audio == name
    config = compose_arguments("doubts=3", "cuts=null")
    assert (config.doubts, config.cuts) == (3, None)


def test_lists_sweeps_and_interpolations_may_contain_such_paths():
    config = compose_arguments("audio=[é (1).wav, it's.wav,'a,b']", "out=été/${n}", "n=100")
    assert (config.audio, config.out) == (["é (1).wav", "it's.wav", "a,b"], "été/100")
    assert compose_arguments("decode.hotwords=[José,[Zoë,3]]").decode.hotwords == [
        "José",
        ["Zoë", 3],
    ]
    assert quote_overrides(["-m", "cuts=é,b", "out=c,d"], {"cuts", "out"}) == [
        "-m",
        "cuts='é',b",
        "out='c,d'",
    ]


def test_hydra_syntax_is_unchanged():
    arguments = [
        *("a=[1,2]", "a=[]", "a={b:1,c:[x,y]}", "a='x,y'", 'a="é"', r"a=x\,y", "a=${b}/c", "a="),
        *("a=${oc.env:HOME,x}", "+a=null", "++a=1.5", "~a", "~a=1", "g/h@p=x", "a=1,2", "--cfg"),
        *("a=range(1,4)", "a=choice(x,y)", "a=glob(*)", "a=[1,2],[3]", "audio=[a,b]", "out=null"),
        'hydra.run.dir="runs/a b"',
    ]
    for flags in [], ["--multirun"]:
        assert quote_overrides(flags + arguments, {"audio", "out"}) == flags + arguments


def test_other_ranks_receive_the_same_values():
    """Lightning repeats the quoted arguments, and appends the run's directory in quotes."""
    quoted = quote_overrides(['out=é "x"'], {"out"})
    assert quote_overrides([*quoted, 'hydra.run.dir="é "x""'], {"out"}) == [
        "out='é \"x\"'",
        "hydra.run.dir='é \"x\"'",
    ]


@pytest.mark.parametrize("command", [train, evaluate])
def test_a_url_as_out_is_rejected_before_a_directory_is_created(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["command", "out=memory://run"])
    with pytest.raises(SystemExit, match="out must be a local path, not 'memory://run'"):
        command.main()
    assert list(tmp_path.iterdir()) == []


def test_both_commands_run_in_a_directory_with_special_characters(tmp_path, monkeypatch):
    run_directory = tmp_path / 'réunion (1), [a=b] it\'s "$5"'
    hotwords_path = tmp_path / "mots clés.txt"
    hotwords_path.write_text("go :1000\n")
    arguments = [*TINY_OVERRIDES, "trainer.enable_progress_bar=false", f"out={run_directory}"]
    arguments.append(f"lfmmi.callbacks.rescoring.hotwords={hotwords_path}")
    monkeypatch.setattr(sys, "argv", ["lfmmi-train", *arguments])
    train.main()
    hotwords_path.unlink()  # The checkpoint stores the phrases.

    arguments = [
        f"checkpoint={run_directory}/checkpoints/best.ckpt",
        f"cuts={run_directory}/data/valid.jsonl.gz",
        f"out={run_directory}/évaluation",
    ]
    monkeypatch.setattr(sys, "argv", ["lfmmi-eval", *arguments, "doubts=0", "exit=null"])
    evaluate.main()
    lines = (run_directory / "évaluation/eval.hyp").read_text().splitlines()
    assert [set(line.split()[1:]) for line in lines] == [{"go"}, {"go"}]
    assert list(tmp_path.iterdir()) == [run_directory]
