"""Output files: fsspec URLs, distinct names for distinct ids, and escaping of formulas."""

import csv
from uuid import uuid4

import fsspec
import pytest
import pytorch_lightning as pl
from toy_model import ToyModel, create_loader, create_trainer, create_utterance

from lfmmi_plugin import (
    EarlyExitCallback,
    GraphCompiler,
    Lattice,
    Lexicon,
    LFMMIError,
    NgramLM,
    PrefixCurveCallback,
    RescoringCallback,
    load_compiler,
)
from lfmmi_plugin.callbacks.reporter import assign_tag_components
from lfmmi_plugin.files import write_text
from lfmmi_plugin.visualization.tables import ReportTable

IDS = ["a/b", "a_b", "A_b", "=1+1"]
TEXTS = ["go", "no", "on", "go on"]
LEXICON = Lexicon({"go": [["G", "O"]], "no": [["N", "O"]], "on": [["O", "N"]], "a": [["A"]]})


@pytest.fixture
def url(tmp_path, monkeypatch):
    """A new directory in fsspec's in-memory file system. No local file may be created."""
    monkeypatch.chdir(tmp_path)
    yield f"memory://{uuid4().hex}"
    assert list(tmp_path.iterdir()) == []


def test_callbacks_write_to_a_url_and_the_checkpoint_opens_from_it(url):
    compiler = GraphCompiler.from_texts(TEXTS, lexicon=LEXICON)
    trainer = create_trainer(
        url,
        PrefixCurveCallback(utterances=IDS[:3]),
        RescoringCallback(output_dir=f"{url}/out", write=["hyp", "lattices"], lm_scale=0.5),
        EarlyExitCallback(look_ahead=0.0, output_dir=f"{url}/out"),
        logger=pl.loggers.CSVLogger(url, "logs", "0"),
    )
    trainer.test(ToyModel(compiler, 10), create_loader(list(map(create_utterance, IDS, TEXTS))))
    trainer.save_checkpoint(f"{url}/model.ckpt")
    assert load_compiler(f"{url}/model.ckpt").outputs == compiler.outputs

    file_system = fsspec.filesystem("memory")
    assert file_system.read_text(f"{url}/out/test.hyp").splitlines() == [
        f"{name} {text}" for name, text in sorted(zip(IDS, TEXTS, strict=True))
    ]
    lattice_paths = file_system.find(f"{url}/out/test_lattices")
    assert len({path.lower() for path in lattice_paths}) == len(IDS)
    lattices = (Lattice.read_slf(f"memory://{path}") for path in lattice_paths)
    assert {x.name: x.best_path().text for x in lattices} == dict(zip(IDS, TEXTS, strict=True))
    assert file_system.cat(f"{url}/logs/0/figures/test_curves_all.png").startswith(b"\x89PNG")
    figure_paths = file_system.glob(f"{url}/logs/0/figures/test_curves_utterance_*")
    assert len({path.lower() for path in figure_paths}) == 3
    for table_path in "logs/0/test_doubts.tsv", "out/exits.tsv":
        rows = file_system.read_text(f"{url}/{table_path}").splitlines()[1:]
        assert {row.split("\t")[0] for row in rows} == {*IDS[:3], "'=1+1"}


def test_errors_name_the_url(url):
    with pytest.raises(LFMMIError, match=f"{url}/model.ckpt: the file does not exist"):
        load_compiler(f"{url}/model.ckpt")
    with write_text(f"{url}/model.ckpt") as file:
        file.write("text")
    with pytest.raises(LFMMIError, match=f"{url}/model.ckpt: this is not a checkpoint"):
        load_compiler(f"{url}/model.ckpt")
    with pytest.raises(LFMMIError, match=r"unregistered://a: fsspec cannot open this URL"):
        load_compiler("unregistered://a")


def test_a_reader_of_paths_that_checkpoints_store_opens_no_url(url):
    NgramLM.estimate([["on"]], 1).to_arpa(f"{url}/lm.arpa")
    assert fsspec.filesystem("memory").isfile(f"{url}/lm.arpa")
    with pytest.raises(LFMMIError, match="must be a local file"):
        NgramLM.from_arpa(f"{url}/lm.arpa")
    with pytest.raises(LFMMIError, match="must be a local file"):
        RescoringCallback(hotwords=f"{url}/lm.arpa")


def test_a_failed_write_keeps_the_remote_file(url):
    with write_text(f"{url}/file.txt") as file:
        file.write("old")
    with pytest.raises(TypeError), write_text(f"{url}/file.txt") as file:
        file.writelines(["new", None])
    assert fsspec.filesystem("memory").read_text(f"{url}/file.txt") == "old"


def test_tag_components_are_distinct_in_any_order():
    expected = {"A_b": "A_b", "a_b": "a_b#2", "a b": "a_b#3", "a/b": "a_b#4", "c/d": "c_d"}
    assert assign_tag_components(expected) == assign_tag_components(reversed(expected)) == expected


def test_only_text_that_starts_a_formula_is_escaped(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1", '"=1"', "'=1", "-inf"]
    others = ["'TIS", "a=1", "-5", "+1.5", "", -0.25, -3, float("-inf")]
    ReportTable(["cell"], [[cell] for cell in formulas + others]).write_tsv(tmp_path / "a.tsv")
    with (tmp_path / "a.tsv").open(newline="") as file:
        _, *cells = (cell for (cell,) in csv.reader(file, "excel-tab"))
    assert cells == [f"'{cell}" for cell in formulas] + list(map(str, others))
