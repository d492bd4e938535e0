"""One run of a recipe: prepare, train, and score the best checkpoint."""

import inspect
import json
import multiprocessing
import shlex
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.loggers import TensorBoardLogger

from lfmmi_plugin import PrefixCurveCallback
from lfmmi_plugin.callbacks.listener import LossListener
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.files import StrPath, write_text
from lfmmi_plugin.utils.validation import LFMMIError

from ..cli.app import format_error_rates, format_exit_metrics
from ..cli.output_manifest import OutputManifest
from ..cli.schema import check_options
from ..data.batches import CutsDataModule
from ..networks.pretrained import HuggingFaceModel
from ..trained import SETTINGS_KEY, read_recipe_checkpoint
from . import resuming, setup
from .callbacks import ClipMetadataCallback, ProgressBar
from .checkpoints import CheckpointCallback, SafeCheckpointIO
from .ranks import run_on_rank_zero, start_ranks
from .recogniser import Recogniser
from .slurm import RequeueCallback

_RESERVED_TRAINER_OPTIONS = {"callbacks", "logger", "enable_checkpointing", "overfit_batches"}


def run_training(config: DictConfig) -> float:
    """Write checkpoints, TensorBoard events, hypotheses and `results.json` under `config.out`.

    Return the monitored value of the best checkpoint.
    """
    if not OmegaConf.select(config, "lfmmi.callbacks.rescoring._target_"):
        raise LFMMIError(
            "lfmmi.callbacks.rescoring is required to select the best checkpoint. Do not set it "
            "to null."
        )
    check_options(config, "train")
    start_time, output_directory = time.monotonic(), Path(config.out).expanduser()
    seed_everything(config.seed)
    has_data = config.data.train and config.data.valid
    if not has_data or config.trainer.get("limit_val_batches") == 0:
        empty_split = "valid" if config.data.train else "train"
        cause = "trainer.limit_val_batches is 0" if has_data else f"data.{empty_split} is empty"
        raise LFMMIError(
            f"training requires data.train, and data.valid with at least one batch, but {cause}."
        )
    rescoring = config.lfmmi.callbacks.rescoring
    if rescoring.name or rescoring.loss:
        raise LFMMIError(
            "lfmmi.callbacks.rescoring must log val/wer, so its name and loss must be null, not "
            f"{rescoring.name!r} and {rescoring.loss!r}."
        )
    metric = ErrorMetric(config.lfmmi.callbacks.rescoring.unit).name
    monitor = config.monitor or f"val/{metric}"
    checkpoints = CheckpointCallback(
        output_directory / resuming.CHECKPOINT_DIRECTORY, monitor, config.monitor_mode
    )
    requeue = RequeueCallback(checkpoints.save_last_checkpoint)
    trainer = _build_trainer(config, [checkpoints, requeue])
    start_ranks(trainer)

    with requeue.install_signal_handler(trainer):
        if config.data.num_workers:
            # Workers start in every epoch, and each would spend seconds importing these modules.
            multiprocessing.set_forkserver_preload(["__main__", CutsDataModule.__module__])
            requeue.block_signal_in_workers()
        run_registry, settings = (
            resuming.RunRegistry(output_directory),
            resuming.serialise_options(config),
        )
        run_start = run_on_rank_zero(
            trainer, lambda: run_registry.register_run(config.resume, settings)
        )
        try:
            data, model = setup.build_data_and_model(config, trainer, settings)
            if (resume_path := run_start.checkpoint) is not None:
                run_on_rank_zero(trainer, lambda: _compare_checkpoint_settings(resume_path, model))
            setup.load_inputs(config, trainer, data, model)
            if config.monitor:
                checkpoints.check_monitor(trainer, model, data)
            if trainer.is_global_zero:
                output_manifest = OutputManifest(
                    output_directory,
                    "train",
                    [output_directory / "results.json", *_iterate_output_files(trainer, data)],
                )
            checkpoints.begin_run(trainer, run_start, model.settings["run"])
            if config.validate_first and run_start.checkpoint is None:
                trainer.validate(model, data, verbose=False)
            trainer.fit(model, data, ckpt_path=run_start.checkpoint)
        except Exception as error:
            if trainer.fit_loop.epoch_loop.batch_progress.total.ready:  # Training had begun.
                raise
            run_registry.unregister_new_run()
            if _is_lightning_option_error(error):
                raise LFMMIError(f"trainer: {error}") from error
            raise

        best_path = checkpoints.select_best_checkpoint(trainer, model, data)
        results: dict[str, Any] = _get_metrics(trainer)
        if (
            isinstance(model.net, HuggingFaceModel)
            and config.model.export
            and trainer.is_global_zero
        ):
            model.net.export_model(Path(config.model.export).expanduser())
            print(f"\nExported the fine-tuned model for transformers: {config.model.export}")
        if "test" in data.cuts:
            trainer.test(model, data, verbose=False)
            results |= _get_metrics(trainer)
        if trainer.is_global_zero:
            results |= {"checkpoint": best_path, "seconds": time.monotonic() - start_time}
            _report_results(results, metric, output_directory)
            output_manifest.remove_stale_files()
    return results[monitor]


def _iterate_output_files(trainer: Any, data: CutsDataModule) -> Iterator[StrPath]:
    """Yield the paths that the callbacks write in training, validation and testing."""
    for callback in (
        candidate for candidate in trainer.callbacks if isinstance(candidate, LossListener)
    ):
        if isinstance(callback, PrefixCurveCallback):
            yield from callback.create_reporter(trainer, "train").get_output_paths("doubts.tsv")
        for split, stage in ("valid", "val"), ("test", "test"):
            if split in data.texts:
                yield from callback.list_output_files(
                    callback.create_reporter(trainer, stage), data.texts[split]
                )


def _is_lightning_option_error(error: Exception) -> bool:
    """Return whether Lightning raised `error` in `fit` for an option, e.g. `val_check_interval`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return type(error) is ValueError and frame.f_globals["__name__"].startswith("pytorch_lightning")


def _compare_checkpoint_settings(resume_path: Path, model: Recogniser) -> None:
    """Print the settings that differ from `resume_path`, and raise if the network differs."""
    checkpoint = read_recipe_checkpoint(resume_path)
    model.on_load_checkpoint(checkpoint)
    print(f"Resuming from {resume_path}")
    if (stored_settings := checkpoint[SETTINGS_KEY].get("run")) is None:
        print("The checkpoint's format stores no run settings, so they cannot be compared.")
    elif changes := resuming.diff_settings(stored_settings, model.settings["run"]):
        print("These settings differ from the checkpoint's:", *changes, sep="\n  ")


def _get_metrics(trainer: Trainer) -> dict[str, float]:
    """Return the scalars of the latest validation or test, including those without a chart."""
    return {tag: float(value) for tag, value in trainer.callback_metrics.items()}


def _build_trainer(config: DictConfig, callbacks: list[Callback]) -> Trainer:
    options = instantiate(config.trainer, _convert_="all")
    supported_keys = (
        inspect.signature(Trainer.__init__).parameters.keys() - _RESERVED_TRAINER_OPTIONS
    )
    if unknown_keys := sorted(options.keys() - supported_keys):
        raise LFMMIError(
            f"trainer.{unknown_keys[0]} is not a Trainer option that lfmmi-train supports."
        )
    if options.get("precision") == "auto":
        options["precision"] = _select_precision(options["accelerator"])
    if options.get("max_epochs") == "auto":
        options["max_epochs"] = 1  # `setup` sets it, once the pretrained model is loaded.
    configured_callbacks = [instantiate(node) for node in config.lfmmi.callbacks.values() if node]
    callbacks = [ClipMetadataCallback(), *callbacks, *configured_callbacks]
    if options["enable_progress_bar"]:
        callbacks.append(ProgressBar(refresh_rate=10))
    defaults = {
        "enable_model_summary": False,
        "reload_dataloaders_every_n_epochs": 1,
        "use_distributed_sampler": False,
    }
    logger = TensorBoardLogger(config.out, "tensorboard", default_hp_metric=False)
    # Under SLURM, Lightning loads any hpc_ckpt_*.ckpt in default_root_dir. This one never has any.
    options["default_root_dir"] = Path(config.out, "tensorboard")
    try:
        trainer = Trainer(callbacks=callbacks, logger=logger, **defaults | options)
    except ValueError as error:  # Lightning checks the user's options here.
        raise LFMMIError(f"trainer: {error}") from error
    trainer.strategy.checkpoint_io = SafeCheckpointIO()
    return trainer


def _select_precision(accelerator: Any) -> str:
    """Select bfloat16 if the hardware supports it. Emulation is many times slower than float32."""
    if accelerator != "cpu" and torch.cuda.is_available():
        is_native = torch.cuda.get_device_capability() >= (8, 0)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if is_native else "32-true"


def _report_results(results: dict[str, Any], metric: str, output_directory: Path) -> None:
    """Write `results` to `results.json`, and print the main metrics."""
    with write_text(output_directory / "results.json") as file:
        print(json.dumps(results, indent=2), file=file)
    print()
    for stage, name in ("val", "Validation"), ("test", "Test"):
        if f"{stage}/{metric}" in results:
            print(f"{name} {format_error_rates(results, f'{stage}/', metric)}")
    for prefix in "test_", "val_":
        if {f"{prefix}exit/audio_saved", f"{prefix}exit/{metric}"} <= results.keys():
            print(format_exit_metrics(results, prefix, metric))
            break
    print(f"Results: {output_directory / 'results.json'}")
    print(
        "See the curves in the tab LF-MMI of: "
        f"tensorboard --logdir {shlex.quote(str(output_directory))}"
    )
