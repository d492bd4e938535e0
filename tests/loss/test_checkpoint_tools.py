"""Checkpoints processed by other tools: averaging, casting, sharding and hyperparameter saving."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from toy_model import ToyModel, create_loader, create_trainer, generate_corpus

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, NgramLM, checkpoint, load_compiler

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

TEXTS = ["go on", "no"]
OTHER_TEXTS = ["on on no", "noon go", "gong"]  # the same units, but another LM and other words


def create_model(texts=TEXTS, batch_count=0):
    loss = LFMMILoss(GraphCompiler.from_texts(texts), ctc_warmup=10)
    for _ in range(batch_count):
        loss(torch.zeros(1, 9, 5), [9], ["go"])
    return nn.ModuleDict({"net": nn.Linear(3, 5), "loss": loss})


def assert_state_intact(state, batch_count=3):
    """Assert that `state` holds the compiler of `TEXTS` and the warm-up count `batch_count`."""
    restored = create_model()
    assert checkpoint.pack_archive(load_compiler(state)) == checkpoint.pack_archive(
        restored.loss.compiler
    )
    restored.load_state_dict(state)
    assert restored.loss._warmup_batch_count == batch_count


def sum_in_place(states):
    total = states[0]
    for state in states[1:]:
        for key in total:
            total[key] += state[key]
    return total


def average_in_place(states):
    return {key: value.div_(len(states)) for key, value in sum_in_place(states).items()}


def compute_running_mean(states):
    mean = states[0]
    for state_count, state in enumerate(states[1:], 2):
        for key, value in mean.items():
            value.mul_(1 - 1 / state_count).add_(state[key] / state_count)
    return mean


def subtract_running_means(states):
    """Average `states` as icefall does, giving the earlier running mean a negative weight."""
    early, late = compute_running_mean(states[:100]), compute_running_mean(states[100:])
    return {key: (late[key] - early[key] * 2 / 3) * 3 for key in late}


def compute_stacked_mean(states):
    return {key: torch.stack([x[key].float() for x in states]).mean(0) for key in states[0]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "average",
    [
        sum_in_place,
        average_in_place,
        compute_running_mean,
        subtract_running_means,
        compute_stacked_mean,
    ],
)
def test_averaging_preserves_compiler_in_any_dtype(average, dtype):
    trained = create_model(batch_count=4)
    states = [{k: v.to(dtype) for k, v in trained.state_dict().items()} for _ in range(300)]
    assert_state_intact(average(states), batch_count=4)
    # The in-place operations on the state dict must not have modified the loss.
    assert_state_intact(trained.state_dict(), batch_count=4)


def test_averaging_gives_mean_warmup_batch_count():
    assert_state_intact(
        average_in_place([create_model(batch_count=n).state_dict() for n in (1, 5)])
    )


def test_float16_state_survives_save_and_deepcopy(tmp_path):
    state = create_model(batch_count=3).half().state_dict()
    torch.save({"model": state}, tmp_path / "model.pt")
    # The file must load without this package.
    assert b"lfmmi_plugin" not in (tmp_path / "model.pt").read_bytes()
    assert load_compiler(tmp_path / "model.pt").num_outputs == 5
    assert_state_intact(copy.deepcopy(state))


def test_average_of_different_compilers_is_rejected():
    states = [create_model(texts).state_dict() for texts in (TEXTS, OTHER_TEXTS)]
    min_length = min(len(state["loss._extra_state"]) for state in states)
    mixed = compute_stacked_mean(
        [{k: v[:min_length] for k, v in state.items()} for state in states]
    )
    with pytest.raises(ValueError, match=r"corrupt.*different compilers"):
        create_model().load_state_dict(mixed)


def test_archive_is_identical_across_processes():
    """Otherwise the checkpoints from before and after a restart could not be averaged."""
    program = f"""
from lfmmi_plugin import GraphCompiler, checkpoint
print(checkpoint.pack_archive(GraphCompiler.from_texts({OTHER_TEXTS[::-1]})).hex())
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    child_output = subprocess.check_output(
        [sys.executable, "-c", program], text=True, env=environment
    )
    assert bytes.fromhex(child_output) == checkpoint.pack_archive(
        GraphCompiler.from_texts(OTHER_TEXTS)
    )


def test_safetensors_round_trip(tmp_path):
    safetensors_torch = pytest.importorskip("safetensors.torch")
    safetensors_torch.save_model(create_model(batch_count=3), tmp_path / "model.safetensors")
    assert_state_intact(safetensors_torch.load_file(tmp_path / "model.safetensors"))


@pytest.fixture
def process_group(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("save", ["save", "async_save"])
@pytest.mark.parametrize("wrapper", ["none", "ddp", "fsdp2"])
def test_distributed_checkpoints_load_into_a_model_with_another_lm(tmp_path, wrapper, save):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import format_utils
    from torch.distributed.checkpoint import state_dict as tools
    from torch.distributed.fsdp import fully_shard

    wrap = {"none": lambda x: x, "ddp": nn.parallel.DistributedDataParallel, "fsdp2": fully_shard}
    saved_model, loading_model = create_model(batch_count=3), create_model(OTHER_TEXTS)
    source, target = (
        wrap[wrapper](nn.Sequential(module)) for module in (saved_model, loading_model)
    )
    state = {"model": tools.get_model_state_dict(source)}
    save_future = getattr(dcp, save)(state, checkpoint_id=tmp_path / "dcp")
    if save == "async_save":
        save_future.result()
    state = {"model": tools.get_model_state_dict(target)}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    tools.set_model_state_dict(target, state["model"])
    assert (
        loading_model.loss._warmup_batch_count,
        "gong" in list(loading_model.loss.compiler.lexicon),
    ) == (3, True)
    assert torch.equal(loading_model.net.weight, saved_model.net.weight)

    format_utils.dcp_to_torch_save(tmp_path / "dcp", tmp_path / "joined.pt")
    assert list(load_compiler(tmp_path / "joined.pt").lexicon) == ["go", "no", "on"]
    options = tools.StateDictOptions(full_state_dict=True, cpu_offload=True)
    full_state = tools.get_model_state_dict(source, options=options)
    assert_state_intact({key.removeprefix("0."): value for key, value in full_state.items()})
    options = tools.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    tools.set_model_state_dict(target, full_state, options=options)

    mismatched_state = tools.get_model_state_dict(nn.Sequential(create_model(["abc"])))
    dcp.load({"model": mismatched_state}, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(ValueError, match="other units"):
        nn.Sequential(create_model(["abc"])).load_state_dict(mismatched_state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_save_pretrained_round_trip(tmp_path, dtype):
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import load_file

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, texts=None):
            super().__init__(config)
            self.net = nn.Linear(3, 5)
            if texts:
                self.loss = create_model(texts).loss
            self.post_init()

    base_model = Pretrained(transformers.PretrainedConfig())
    base_model.save_pretrained(tmp_path / "plain")
    tuned = Pretrained.from_pretrained(tmp_path / "plain", TEXTS, dtype=dtype).train()
    for _ in range(3):
        tuned.loss(torch.zeros(1, 9, 5), [9], ["go"])
    tuned.save_pretrained(tmp_path / "tuned")
    assert_state_intact(load_file(tmp_path / "tuned/model.safetensors"))
    reloaded = Pretrained.from_pretrained(tmp_path / "tuned", OTHER_TEXTS, dtype=dtype)
    assert reloaded.loss._warmup_batch_count == 3
    assert torch.equal(reloaded.net.weight, base_model.net.weight.to(dtype))


class HyperparameterModel(ToyModel):
    def __init__(self, compiler, lexicon, lm):
        super().__init__(compiler)
        self.save_hyperparameters()


def test_compiler_lexicon_and_lm_load_from_hyperparameters(compiler, tmp_path):
    lexicon = Lexicon.from_characters(TEXTS, units=[*"ong ", "<blk>"])
    lm, batches = NgramLM.estimate([["go", "on"]], 2), create_loader(generate_corpus(2))
    checkpoint_callback = pl.callbacks.ModelCheckpoint(tmp_path)
    create_trainer(tmp_path, checkpoint_callback, max_epochs=1).fit(
        HyperparameterModel(compiler.scaled(0.5), lexicon, lm), batches
    )
    path = checkpoint_callback.best_model_path

    loaded = HyperparameterModel.load_from_checkpoint(path)
    assert loaded.loss.acoustic_scale == load_compiler(path).acoustic_scale == 0.5
    assert loaded.hparams.lexicon.settings() == lexicon.settings()
    assert loaded.hparams.lm.score(["on", "go"]) == lm.score(["on", "go"])
    resumed = create_trainer(tmp_path)
    resumed.fit(loaded, batches, ckpt_path=path)
    assert resumed.global_step == 2

    program = f"""
import torch
from lfmmi_plugin import LFMMILoss
print(torch.load({path!r}, weights_only=True)["hyper_parameters"]["compiler"].num_outputs)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["5"]


def test_copying_compiler_does_not_rebuild_graphs(compiler):
    assert copy.deepcopy(compiler).denominator is compiler.denominator
    assert copy.copy(compiler).token_table is compiler.token_table
    assert pickle.loads(pickle.dumps(compiler)).outputs == compiler.outputs
