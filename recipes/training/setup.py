"""The set-up of `lfmmi-train` before its first step: the data, the compiler and the network."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig
from pytorch_lightning import Trainer

from lfmmi_plugin import GraphCompiler, Lexicon
from lfmmi_plugin.decoding.search.hotword_file import HotwordFile
from lfmmi_plugin.files import compute_digest
from lfmmi_plugin.graphs.transcripts import estimate_word_lm
from lfmmi_plugin.language.lexicon import UnspellableWordError
from lfmmi_plugin.language.words import format_first_items
from lfmmi_plugin.utils.validation import LFMMIError

from ..cli.app import to_container
from ..cli.schema import ModelOptions, get_model_type
from ..data.audio import WaveformExtractor
from ..data.augment import FeatureAugmenter
from ..data.batches import CutsDataModule
from ..data.features import (
    AudioStore,
    CacheableExtractor,
    FbankExtractor,
    FeatureStore,
    require_audio,
)
from ..networks import alphabet, hub
from ..networks.base import AcousticModel, FbankModel
from ..networks.custom import CustomModel
from ..networks.pretrained import HuggingFaceModel
from ..networks.tdnn import Tdnn
from . import lm_files, resuming
from .ranks import run_on_rank_zero
from .recogniser import Recogniser

# The values of trainer.max_epochs=auto and optimizer.lr=auto. With a new head and the higher
# learning rate, the encoder collapses to a constant output before the head has learnt.
_ADAPTATION_EPOCHS, _NEW_HEAD_EPOCHS = 3, 30
_ADAPTATION_LR, _NEW_HEAD_LR = 4e-4, 1e-4


def build_data_and_model(
    config: DictConfig, trainer: Trainer, run_settings: dict[str, str]
) -> tuple[CutsDataModule, Recogniser]:
    """Build the data module and the untrained model from `config`. Call `load_inputs` next."""
    data = run_on_rank_zero(trainer, lambda: _read_data(config))
    settings: dict[str, Any] = {key: to_container(config[key]) for key in ("model", "optimizer")}
    net: AcousticModel
    extractor: FbankExtractor | WaveformExtractor
    if get_model_type(config.model) == "huggingface":
        net, lexicon = _build_pretrained_model(config, trainer, data, settings)
        compiler, extractor, augment = _build_compiler(config, data, lexicon), net.extractor, None
    else:
        rate = config.features.sampling_rate or data.cuts["train"][0].sampling_rate
        extractor = FbankExtractor(**to_container(config.features) | {"sampling_rate": rate})
        settings["features"], augment = (
            asdict(extractor),
            FeatureAugmenter(**to_container(config.augment)),
        )
        compiler = _build_compiler(config, data)
        dimensions = extractor.feature_dim, compiler.num_outputs
        if get_model_type(config.model) == "custom":
            net = CustomModel.from_config(*dimensions, config.model)
        else:
            net = Tdnn(*dimensions, ModelOptions(**settings["model"]))

    _check_transcripts(trainer, data, compiler)
    run_on_rank_zero(trainer, lambda: _write_word_lms(config, data, compiler))
    settings |= {
        "decoding": _serialise_callback_options(config.lfmmi.callbacks.rescoring),
        "early_exit": _serialise_callback_options(config.lfmmi.callbacks.get("early_exit")),
        "run": run_settings | resuming.compute_corpus_digests(data.texts),
    }
    frame_shift = config.lfmmi.loss.frame_shift or extractor.frame_shift * net.subsampling
    loss = instantiate(config.lfmmi.loss, _partial_=True)(compiler, frame_shift=frame_shift)
    return data, Recogniser(extractor, net, loss, augment, settings)


def load_inputs(
    config: DictConfig, trainer: Trainer, data: CutsDataModule, model: Recogniser
) -> None:
    """Set `data.stores`, computing uncached features. This can take hours, so run checks first."""
    net, extractor = model.net, model.extractor
    if isinstance(net, FbankModel):
        assert isinstance(extractor, FbankExtractor)
        data.stores = stores = _build_feature_stores(config, trainer, data, extractor)
        net.fit_normalisation(frames := stores["train"].map_frames())
        if config.blank_prior:
            net.initialise_blank_bias(
                model.loss.compiler, data.texts["train"].values(), len(frames)
            )
        return
    assert isinstance(net, HuggingFaceModel)
    device, precision = trainer.strategy.root_device, str(trainer.precision)
    if config.model.cache and (frozen_extractor := net.create_frozen_extractor(device, precision)):
        data.stores = _build_feature_stores(config, trainer, data, frozen_extractor)
    else:
        if config.model.cache and config.model.trained_layers is not None:
            print("This model's top layers cannot run separately, so all layers run in every step.")
        run_on_rank_zero(trainer, lambda: require_audio(chain(*data.cuts.values())))
        data.stores = {split: AudioStore(cuts, net.extractor) for split, cuts in data.cuts.items()}


def _build_pretrained_model(
    config: DictConfig, trainer: Trainer, data: CutsDataModule, settings: dict[str, Any]
) -> tuple[HuggingFaceModel, Lexicon]:
    """Load `model.name`, resolve the options that depend on it, and record both in `settings`."""
    options, texts = settings["model"], data.texts["train"].values()
    model, settings["pretrained"], lexicon, has_new_head = hub.load_for_training(
        options["name"], options["config"], texts, new_head=options["new_head"]
    )
    net, options["new_head"] = HuggingFaceModel(model, settings["pretrained"]), has_new_head
    if not has_new_head:
        alphabet.check_script(texts, lexicon)
    elif trainer.is_global_zero:
        print(
            f"Training a new output layer with {len(lexicon.units)} units: "
            f"{format_first_items(lexicon.units, 100)}"
        )
    if options["trained_layers"] == "auto":
        # The top layers of a self-supervised encoder are specific to its pre-training task.
        options["trained_layers"] = -(-net.layer_count // 3) if has_new_head else 2
    if config.optimizer.lr == "auto":
        settings["optimizer"]["lr"] = _NEW_HEAD_LR if has_new_head else _ADAPTATION_LR
    if config.trainer.get("max_epochs") == "auto":
        trainer.fit_loop.max_epochs = _NEW_HEAD_EPOCHS if has_new_head else _ADAPTATION_EPOCHS
    net.freeze_layers(options["trained_layers"])
    return net, lexicon


def _build_feature_stores(
    config: DictConfig, trainer: Trainer, data: CutsDataModule, extractor: CacheableExtractor
) -> dict[str, FeatureStore]:
    cache_directory, splits = Path(config.data.cache).expanduser(), data.cuts.items()
    stores = run_on_rank_zero(
        trainer,
        lambda: {split: FeatureStore(cuts, extractor, cache_directory) for split, cuts in splits},
    )
    if not cache_directory.is_dir():
        raise LFMMIError(
            f"this node cannot access rank 0's feature cache, {cache_directory}. Set out "
            "and data.cache to paths on a shared file system."
        )
    return stores


def _read_data(config: DictConfig) -> CutsDataModule:
    """Write the manifests, if `config.prepare` is set, and read them."""
    if config.prepare is not None:
        instantiate(config.prepare)
    return CutsDataModule(config.data, config.seed)


def _build_compiler(
    config: DictConfig, data: CutsDataModule, model_lexicon: Lexicon | None = None
) -> GraphCompiler:
    """Build the compiler. Its units must equal those of a pretrained model's `model_lexicon`."""
    node = config.lfmmi.compiler
    overrides = {} if model_lexicon is None or node.get("lexicon") else {"lexicon": model_lexicon}
    create_compiler = instantiate(node, _partial_=True)
    texts = [data.texts["train"].values()] if node.get("_partial_") else []
    compiler = create_compiler(*texts, **overrides)
    if model_lexicon is not None and (compiler.outputs, compiler.topology) != (
        model_lexicon.units,
        "ctc",
    ):
        raise LFMMIError(
            "the units of lfmmi.compiler differ from the pretrained model's: "
            f"{compiler.num_outputs} outputs under topology={compiler.topology}, against "
            f"{len(model_lexicon.units)} under ctc. Keep lexicon=null, topology=ctc and "
            "end_token=false, and add no silence unit."
        )
    return compiler


def _write_word_lms(config: DictConfig, data: CutsDataModule, compiler: GraphCompiler) -> None:
    for order in config.word_lm_orders:
        lm = estimate_word_lm(data.texts["train"].values(), compiler.lexicon, order)
        lm_files.write_lm(lm, Path(config.out, lm_files.LM_DIRECTORY, f"{order}gram.arpa"))


def _check_transcripts(trainer: Trainer, data: CutsDataModule, compiler: GraphCompiler) -> None:
    """Print how many utterances the loss excludes because of an unspellable word.

    Raises:
        LFMMIError: if these are most of data.train or all of data.valid, or if a word in any split
            has no lexicon entry.
    """
    summaries, examples = [], []
    for split, texts in data.texts.items():
        spelling_errors = []
        for cut_id, text in texts.items():
            try:
                compiler.lexicon.known_words(text)
            except UnspellableWordError as error:
                spelling_errors.append(f"In utterance {cut_id!r}, {error}")
            except LFMMIError as error:
                raise LFMMIError(f"data.{split}, utterance {cut_id!r}: {error}") from None
        if not spelling_errors:
            continue
        summary = f"{len(spelling_errors):,} of {len(texts):,} utterances of data.{split}"
        max_count = {"train": len(texts) // 2, "valid": len(texts) - 1}.get(split, len(texts))
        if len(spelling_errors) > max_count:
            raise LFMMIError(
                f"{summary} have an unspellable word, so the loss would exclude them. "
                f"{spelling_errors[0]} Or use a model or lexicon whose units include the character."
            )
        summaries.append(summary)
        examples.append(spelling_errors[0])
    if summaries and trainer.is_global_zero:
        print(f"The loss excludes {', '.join(summaries)} for an unspellable word. {examples[0]}")


def _serialise_callback_options(callback: DictConfig | None) -> dict[str, Any]:
    """Return the options of `callback`, with absolute LM paths and the LM files' digests."""
    settings = to_container(callback) if callback else {}
    for key in "rules", "propose":  # The callback's state dict stores these.
        settings.pop(key, None)
    if isinstance(settings.get("hotwords"), str):  # Store the phrases, so the file may be deleted.
        settings["hotwords"] = dict(HotwordFile(settings["hotwords"]))
    for key in lm_files.LM_OPTIONS:
        if isinstance(settings.get(key), str):
            settings[key] = str(Path(settings[key]).expanduser().resolve())
            settings[f"{key}_digest"] = compute_digest(settings[key])
    return settings
