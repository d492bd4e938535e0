"""Multi-process tests, over gloo on the loopback interface. Each process runs this file."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from toy_model import (
    ToyModel,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
    load_events,
)

from lfmmi_plugin import (
    EarlyExitCallback,
    GraphCompiler,
    Lexicon,
    PrefixCurveCallback,
    RescoringCallback,
)

pytestmark = pytest.mark.slow

# With two ranks, the sampler pads these seven items by repeating the first.
ITEMS = [create_utterance("wrong", "go go", acoustic_text="no"), *generate_corpus(6)]
SENTENCES = [item["text"] for item in ITEMS]
TINY_DEMO = [
    "recipe=demo",
    *("prepare.train=81", "prepare.valid=7", "prepare.test=5", "model.width=16"),
    *("lfmmi.callbacks.prefix_curves.utterances=1", "lfmmi.callbacks.early_exit.error_budget=0.1"),
    "lfmmi.callbacks.early_exit.confidence=null",
    *("trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "validate_first=false"),
]


@contextmanager
def launch_nodes(node_count, *arguments):
    """Start this file once per node. Yield the processes, and kill them on exit."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, *map(str, arguments)]
    processes = [
        subprocess.Popen(command, env=os.environ | environment | {"NODE_RANK": str(node)})
        for node in range(node_count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_nodes(node_count, *arguments):
    with launch_nodes(node_count, *arguments) as processes:
        return [process.wait(timeout=300) for process in processes]


def fit_and_test_toy_model(directory, strategy="auto", devices=1, num_nodes=1):
    """Fit, then test the checkpoint. Each rank has a separate output directory."""
    lexicon = Lexicon({"go": [["G", "O"]], "no": [["N", "O"]], "on": [["O", "N"], ["A", "N"]]})
    model = ToyModel(GraphCompiler.from_texts(["go on", "no"], lexicon=lexicon), initial_logit=5.0)
    out = Path(directory, f"rank{os.environ.get('LOCAL_RANK') or os.environ.get('NODE_RANK', 0)}")
    options = {"strategy": strategy, "devices": int(devices), "num_nodes": int(num_nodes)}

    def build_trainer():
        callbacks = (
            PrefixCurveCallback(utterances=1, doubts=3, output_dir=out),
            RescoringCallback(lm_scales=[0.5, 2], output_dir=out, write=["hyp", "ctm", "lattices"]),
            EarlyExitCallback(
                look_ahead=0.0, error_budget=0.3, confidence=None, grammar=SENTENCES, output_dir=out
            ),
            pl.callbacks.ModelCheckpoint(Path(directory, "saved"), "last"),
        )
        return create_trainer(out, *callbacks, max_epochs=1, **options)

    trainer, checkpoint_path = build_trainer(), Path(directory, "saved/last.ckpt")
    # Every rank trains on the same utterance, so the weights are those of one process.
    trainer.fit(model, create_loader(ITEMS[1:2] * trainer.world_size, 1), create_loader(ITEMS, 2))
    logged = {tag: float(value) for tag, value in trainer.callback_metrics.items()}
    logged |= build_trainer().test(model, create_loader(ITEMS, 2), checkpoint_path, verbose=False)[
        0
    ]
    Path(directory, f"{out.name}.json").write_text(json.dumps(logged))


def read_outputs(directory):
    """Read the scalars, files and figures that `fit_and_test_toy_model` wrote to `directory`."""
    out = directory / "rank0"
    names = "val.hyp", "val.ctm", "test.hyp", "test.ctm", "exits.tsv"
    names += "train_doubts.tsv", "val_doubts.tsv", "test_doubts.tsv"
    files = {name: (out / name).read_text() for name in names}
    files["lattices"] = sorted(path.name for path in (out / "test_lattices").iterdir())
    logged = load_events(out / "events")
    images = {tag: logged.Images(tag)[-1].encoded_image_string for tag in logged.Tags()["images"]}
    return json.loads((directory / "rank0.json").read_text()), files, images


@pytest.fixture(scope="module")
def single_process(tmp_path_factory):
    fit_and_test_toy_model(directory := tmp_path_factory.mktemp("alone"))
    return read_outputs(directory)


@pytest.mark.parametrize(("strategy", "devices", "count"), [("ddp", 1, 2), ("ddp_spawn", 2, 1)])
def test_two_processes_match_a_single_process(single_process, tmp_path, strategy, devices, count):
    assert run_nodes(count, "toy", tmp_path, strategy, devices, count) == [0] * count
    scalars, files, images = read_outputs(tmp_path)
    assert min(scalars["val/wer"], scalars["test/wer"], scalars["test_exit/audio_saved"]) > 0
    assert scalars == pytest.approx(single_process[0])
    assert files == single_process[1]
    assert {"val_exit/frontier", "test/curves/all"} <= images.keys() == single_process[2].keys()
    assert [tag for tag in images if images[tag] != single_process[2][tag]] == []
    assert not (tmp_path / "rank1").exists()
    if count == 2:
        assert json.loads((tmp_path / "rank1.json").read_text()) == scalars


def test_testing_in_spawned_processes_without_a_checkpoint_warns(tmp_path):
    callback = RescoringCallback(lm_scales=[1, 2])
    trainer = create_trainer(tmp_path, callback, strategy="ddp_spawn", devices=2)
    with pytest.warns(UserWarning, match="settings tuned in validation are lost"):
        callback.on_test_start(trainer)


def install_training_spies(out):
    """Log, to files beside `out`, the paths that this process writes and the ids it trains on."""
    from lfmmi_plugin import LFMMILoss

    rank = os.environ.get("LOCAL_RANK") or os.environ["NODE_RANK"]
    writes_file = Path(f"{out}.writes{rank}").open("w", 1)  # noqa: SIM115
    ids_file = Path(f"{out}.ids{rank}").open("w", 1)  # noqa: SIM115

    def record_write(event, details):
        is_opened_for_writing = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_opened_for_writing or event in ("os.rename", "os.remove")) and f"{out}/" in str(
            details[0]
        ):
            print(os.fsdecode(details[0]), file=writes_file)

    def record_ids(module, _, result):
        if isinstance(module, LFMMILoss) and module.training:
            print(*result.ids, file=ids_file)

    sys.addaudithook(record_write)
    torch.nn.modules.module.register_module_forward_hook(record_ids)


def read_written_paths(rank, out):
    """Return the top-level entries of `out` that `rank` wrote to.

    `.hydra` is excluded, because Hydra saves its config on each node before ranks are assigned.
    """
    lines = Path(f"{out}.writes{rank}").read_text().splitlines()
    return {Path(line).relative_to(out).parts[0] for line in lines} - {".hydra"}


def test_a_recipe_on_two_nodes_is_killed_and_resumes_on_two_devices(tmp_path):
    out = tmp_path / "run"
    last, recipe = out / "checkpoints/last.ckpt", [f"out={out}", *TINY_DEMO]
    with launch_nodes(2, *recipe, "+trainer.num_nodes=2", "trainer.max_epochs=1000") as processes:
        deadline = time.monotonic() + 300
        while not last.exists():
            assert [process.poll() for process in processes] == [None, None]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        time.sleep(0.5)
    assert {"data", "features", "lm", "tensorboard"} <= read_written_paths(0, out)
    assert read_written_paths(1, out) == set()
    killed = torch.load(last, weights_only=True)

    epochs = f"trainer.max_epochs={killed['epoch'] + 2}"
    assert run_nodes(1, *recipe, "trainer.devices=2", epochs, "resume=last") == [0]
    assert read_written_paths(1, out) == set()
    first, second = (Path(f"{out}.ids{rank}").read_text().split() for rank in (0, 1))
    assert len({*first, *second}) == 81
    assert len(first) + len(second) <= 82  # One utterance may repeat, to pad the last batch.

    def get_history_steps(checkpoint):
        groups = checkpoint["callbacks"][PrefixCurveCallback().state_key]["histories"]
        return {name: history["steps"] for name, history in groups["val/curves"].items()}

    resumed = torch.load(last, weights_only=True)
    ((name, before),) = get_history_steps(killed).items()
    assert get_history_steps(resumed) == {name: [*before, resumed["global_step"]]}
    assert resumed["global_step"] > killed["global_step"] == before[-1]

    results = json.loads((out / "results.json").read_text())
    expected = evaluate_in_one_process(
        results["checkpoint"], out / "data/test.jsonl.gz", tmp_path / "alone"
    )
    for tag in "wer", "oracle_wer", "exit/wer", "exit/audio_saved":
        assert results[("test_" if "/" in tag else "test/") + tag] == pytest.approx(expected[tag])
    assert (out / "test.hyp").read_text() == (tmp_path / "alone/eval.hyp").read_text()
    assert (out / "exits.tsv").read_text() == (tmp_path / "alone/exits.tsv").read_text()


def evaluate_in_one_process(checkpoint, cuts, out):
    from hydra import compose, initialize_config_module

    from lfmmi_plugin.recipes.evaluation.run import run_evaluation

    with initialize_config_module("lfmmi_plugin.configs", version_base="1.3"):
        run_evaluation(compose("eval", [f"checkpoint={checkpoint}", f"cuts={cuts}", f"out={out}"]))
    return json.loads((out / "eval.json").read_text())


def test_an_error_on_rank_0_terminates_both_nodes_with_its_message(tmp_path, capfd):
    recipe = "recipe=yesno", "data.root=nowhere", "trainer.accelerator=cpu", "+trainer.num_nodes=2"
    assert run_nodes(2, f"out={tmp_path / 'run'}", *recipe) == [1, 1]
    stderr = capfd.readouterr().err
    assert stderr.count("nowhere has 0 .wav files") == 2
    assert "Traceback" not in stderr


if __name__ == "__main__":
    if sys.argv[1] == "toy":
        fit_and_test_toy_model(*sys.argv[2:])
    else:
        from lfmmi_plugin.recipes.cli.train import main

        install_training_spies(sys.argv[1].removeprefix("out="))
        main()
