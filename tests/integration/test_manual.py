"""The manual's links, and its examples that are not doctests."""

import gzip
import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import soundfile
import torch
from hydra import compose, initialize_config_dir
from toy_model import (
    ToyModel,
    collate_batch,
    create_loader,
    create_utterance,
    generate_corpus,
    load_events,
)

from lfmmi_plugin import AllOf, GraphCompiler, Patience, PosteriorThreshold
from lfmmi_plugin.recipes.networks.custom import CustomModel

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_prose(page):
    return re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def read_anchors(page):
    headings = re.findall("^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in read_anchors(target))


def test_links_and_anchors_resolve():
    pattern = r'(?:\]\(|src=")(?!https?:)([^)"]+)'
    links = [(page, link) for page in PAGES for link in re.findall(pattern, read_prose(page))]
    broken = [(page.name, link) for page, link in links if not is_valid_link(page, link)]
    assert broken == []
    assert {ROOT / link for page, link in links if page.name == "README.md"} >= set(PAGES[1:])


def read_examples(page, heading="", language="python"):
    """Return the code blocks of `page` under `heading`, or all of them if `heading` is empty."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "\n".join(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL))


def run_examples(page, heading="", **namespace):
    exec(read_examples(page, heading), namespace)
    return namespace


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TimeMajor(torch.nn.Linear):
    def __init__(self, num_outputs):
        super().__init__(5, num_outputs)

    def forward(self, inputs, lengths):
        return super().forward(inputs).transpose(0, 1).log_softmax(2), lengths


def test_existing_ctc_model_example():
    batch = collate_batch(generate_corpus(4))
    variables = {"train_texts": batch["texts"], "vocabulary": " gno", "MyCtcNetwork": TimeMajor}
    model = run_examples("trainers.md", "An existing CTC model", **variables)["Model"]()
    ctc_state_dict = {f"net.{name}": value for name, value in TimeMajor(5).state_dict().items()}
    model.load_state_dict(ctc_state_dict)
    model.training_step(batch, 0).backward()
    assert model.loss.compiler.outputs == ["<space>", "g", "n", "o", "<blk>"]
    assert model.net.weight.grad.abs().sum() > 0


def test_several_heads_example(compiler):
    class Heads(pl.LightningModule):
        def validation_step(self, batch, _):
            for loss in self.middle, self.final:
                loss(10 * batch["inputs"], batch["lengths"], batch["texts"])

    model = Heads()
    namespace = run_examples(
        "trainers.md", "Several heads", self=model, phones=compiler, pieces=compiler
    )
    trainer = pl.Trainer(accelerator="cpu", callbacks=namespace["callbacks"], logger=False)
    (tags,) = trainer.validate(model, create_loader(generate_corpus(4)))
    assert {"val/middle/log_posterior", "val/final/log_posterior", "val/final/wer"} <= set(tags)


def test_lhotse_batches_example(compiler):
    model = ToyModel(compiler, initial_logit=20)
    inputs = create_utterance("a", "go no")["inputs"][None]
    supervisions = {
        "sequence_idx": torch.tensor([0, 0]),
        "start_frame": torch.tensor([0, 16]),
        "num_frames": torch.tensor([16, 20]),
        "text": ["go", "no"],
    }
    step = run_examples("trainers.md", "lhotse batches")["training_step"]
    assert 0 <= step(model, {"inputs": inputs, "supervisions": supervisions}, 0) < 1e-3


def test_imported_graphs_example(write):
    write("0 0 1 1 0.0\n0 0 2 2 0.0\n0\n", "den.fst")
    variables = {"scores": torch.zeros(1, 3, 2), "lengths": [3], "texts": ["a"]}
    namespace = run_examples("graphs.md", paths=[write("0 0 2 2 0.0\n0\n")], **variables)
    assert namespace["result"].log_posterior.exp().item() == pytest.approx(1 / 8)


def test_early_exit_training_and_streaming_example(compiler):
    commands = ["go on", "no go"]
    clips = create_loader(
        [create_utterance(f"utt{i}", text) for i, text in enumerate(commands * 200)], 100
    )
    grammar = GraphCompiler.from_grammar(commands, lexicon=compiler.lexicon)
    model = ToyModel(grammar, initial_logit=20, frame_shift=0.02)
    namespace = run_examples(
        "early_exit.md",
        pl=pl,
        commands=commands,
        lexicon=compiler.lexicon,
        net=lambda features, lengths: model.net(features),
        features=torch.randn(1, 20, 5),
        lengths=[20],
        model=model,
        valid_loader=clips,
        test_loader=clips,
    )
    decision = namespace["decoder"].stream().feed(20 * create_utterance("a", "no go")["inputs"])
    assert (decision.text, decision.exited, decision.frames) == ("no go", True, 2)
    assert len(Path("runs/mine/exits.tsv").read_text().splitlines()) == 1 + 400


def test_hydra_app_example_with_a_custom_rule(tmp_path, write):
    write(read_examples("recipes.md", "Your own Hydra app", "yaml"), "app.yaml")
    (tmp_path / "exit").mkdir()
    rules = read_examples("early_exit_reference.md", "Rules", "yaml")
    write("# @package _global_\n" + rules, "exit/mine.yaml")
    with initialize_config_dir(str(tmp_path), version_base=None):
        cfg = compose("app", ["+exit=mine"])
    namespace = run_examples("recipes.md", "Your own Hydra app", cfg=cfg, train_texts=["go on"])
    exit_callback = namespace["callbacks"][-1]
    assert namespace["loss"].frame_shift == 0.04
    assert exit_callback.rule == AllOf([PosteriorThreshold(), Patience(2)])
    assert list(exit_callback.rules) == ["main", "margin", "patience", "trailing_blanks"]


@pytest.mark.slow
def test_hugging_face_example_logs_curves_and_wer(data):
    pytest.importorskip("transformers")
    (transcript_path,) = (data / "librispeech/test-other/3005").rglob("*.trans.txt")
    clips = [
        {
            "id": name,
            "audio": soundfile.read(transcript_path.with_name(f"{name}.flac"))[0],
            "text": text,
        }
        for name, text in (
            line.split(maxsplit=1) for line in transcript_path.read_text().splitlines()[:4]
        )
    ]
    with gzip.open(data / "text/librispeech_dev_clean.txt.gz", "rt") as file:
        texts = [line.split(maxsplit=1)[1] for line in file]
    logged = run_examples("pretrained.md", "In your own trainer", clips=clips, train_texts=texts)[
        "logged"
    ]
    assert logged["val/wer"] <= logged["val/greedy_wer"] < 0.2
    assert logged["val/first_pass_wer"] < 0.2
    assert logged["val/oov_rate"] > 0
    assert logged["val/infeasible"] == 0
    assert logged["val/never_settles"] < 1
    assert "val/curves/all" in load_events(next(Path("lightning_logs").iterdir())).Tags()["images"]


def test_custom_network_example_works_with_custom_model():
    net = CustomModel(40, 7, run_examples("recipes.md", "Networks")["Recurrent"](40, 7))
    scores, lengths = net(torch.randn(2, 9, 40), torch.tensor([9, 4]))
    assert (net.subsampling, scores.shape, lengths.tolist()) == (2, (2, 5, 7), [5, 2])
