"""Tiny Hugging Face CTC models with random weights, and a corpus for them."""

import json
from copy import deepcopy

import numpy as np
import pytest
import soundfile
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY = ["|", "G", "N", "O", "<unk>", "<pad>"]  # The blank is last, as in many real models.
TEXTS = ["GO ON", "NO", "NO GO", "ON", "GO GO NO", "ON NO"]

_ENCODER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_ENCODER_CONFIG |= {"intermediate_size": 16}
_WAVEFORM_CONFIG = _ENCODER_CONFIG | {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4}
_WAVEFORM_CONFIG |= {"num_conv_pos_embedding_groups": 2}
_SEW_CONFIG = _WAVEFORM_CONFIG | {"conv_dim": [4] * 13}
_PARAKEET_CONFIG = _ENCODER_CONFIG | {"subsampling_conv_channels": 4}
_GRANITE_CONFIG = _ENCODER_CONFIG | {"vocab_size": 6, "num_mel_bins": 32, "context_size": 8}
_STABLE_LAYER_NORM_CONFIG = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
_MASKED_EXTRACTOR = "Wav2Vec2FeatureExtractor", {"return_attention_mask": True}
_DEFAULT_EXTRACTOR = "Wav2Vec2FeatureExtractor", {}

# Maps a name to (model type, configuration, feature extractor, frame shift).
ARCHITECTURES = {
    "base": ("wav2vec2", _WAVEFORM_CONFIG, _DEFAULT_EXTRACTOR, 0.02),
    "large": ("wav2vec2", _WAVEFORM_CONFIG | _STABLE_LAYER_NORM_CONFIG, _MASKED_EXTRACTOR, 0.02),
    "mms": (
        "wav2vec2",
        _WAVEFORM_CONFIG | _STABLE_LAYER_NORM_CONFIG | {"adapter_attn_dim": 2},
        _MASKED_EXTRACTOR,
        0.02,
    ),
    "8kHz": ("wav2vec2", _WAVEFORM_CONFIG, (_DEFAULT_EXTRACTOR[0], {"sampling_rate": 8000}), 0.04),
    "adapter": (
        "wav2vec2",
        _WAVEFORM_CONFIG | {"add_adapter": True, "num_adapter_layers": 1},
        _MASKED_EXTRACTOR,
        0.04,
    ),
    "hubert": ("hubert", _WAVEFORM_CONFIG, _DEFAULT_EXTRACTOR, 0.02),
    "wavlm": ("wavlm", _WAVEFORM_CONFIG | _STABLE_LAYER_NORM_CONFIG, _MASKED_EXTRACTOR, 0.02),
    "data2vec": ("data2vec-audio", _WAVEFORM_CONFIG, _MASKED_EXTRACTOR, 0.02),
    "conformer": ("wav2vec2-conformer", _WAVEFORM_CONFIG, _MASKED_EXTRACTOR, 0.02),
    "sew": ("sew", _SEW_CONFIG, _DEFAULT_EXTRACTOR, 0.02),
    "parakeet": (
        "parakeet_ctc",
        {"encoder_config": _PARAKEET_CONFIG},
        ("ParakeetFeatureExtractor", {}),
        0.08,
    ),
    "bert": ("wav2vec2-bert", _ENCODER_CONFIG, ("SeamlessM4TFeatureExtractor", {}), 0.02),
    "sew-d": ("sew-d", _SEW_CONFIG, _DEFAULT_EXTRACTOR, 0.02),
    "unispeech": ("unispeech", _WAVEFORM_CONFIG, _DEFAULT_EXTRACTOR, 0.02),
    "unispeech-sat": ("unispeech-sat", _WAVEFORM_CONFIG, _DEFAULT_EXTRACTOR, 0.02),
    "lasr": ("lasr_ctc", {"encoder_config": _PARAKEET_CONFIG}, ("LasrFeatureExtractor", {}), 0.04),
    "omniasr": (
        "omniasr_ctc",
        {"audio_config": _WAVEFORM_CONFIG, "blank_token_id": 5},
        ("OmniASRFeatureExtractor", {}),
        0.02,
    ),
    # Granite's own extractor requires torchaudio. LASR's has the same interface.
    "granite": (
        "granite_speech5_ctc",
        {"encoder_config": _GRANITE_CONFIG},
        ("LasrFeatureExtractor", {}),
        0.04,
    ),
}


def save_model(directory, architecture="base"):
    model_type, options, (extractor, extractor_options), _ = deepcopy(ARCHITECTURES[architecture])
    directory.mkdir(parents=True)
    (directory / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(VOCABULARY)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        directory / "vocab.json", bos_token=None, eos_token=None
    )
    tokenizer.save_pretrained(directory)
    getattr(transformers, extractor)(**extractor_options).save_pretrained(directory)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=6, pad_token_id=5, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCTC.from_config(config)
    # With the default initialisation of the output layer, all scores would be nearly equal.
    torch.nn.init.normal_((getattr(model, "lm_head", None) or model.ctc_head).weight)
    model.save_pretrained(directory)
    return directory


def save_encoder(directory, architecture="base", model_class="AutoModel"):
    """Save a model without an output layer or a tokenizer, as self-supervised models are."""
    model_type, options, (extractor, extractor_options), _ = ARCHITECTURES[architecture]
    getattr(transformers, extractor)(**extractor_options).save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    getattr(transformers, model_class).from_config(config).save_pretrained(directory)
    return directory


def generate_noise(seconds, rate=16000):
    sample_count = round(seconds * rate)
    return np.random.default_rng(sample_count).normal(0, 0.1, sample_count).astype(np.float32)


def save_corpus(directory, texts=TEXTS):
    """Write a NeMo manifest of noise clips with different lengths, and return its path."""
    directory.mkdir(parents=True)
    lines = []
    for i, text in enumerate(texts):
        soundfile.write(directory / f"u{i}.wav", generate_noise(0.9 + 0.13 * i), 16000)
        lines.append(json.dumps({"audio_filepath": f"u{i}.wav", "text": text}) + "\n")
    (directory / "corpus.jsonl").write_text("".join(lines))
    return directory / "corpus.jsonl"


def build_overrides(model, corpus, output_directory):
    """Return the arguments of `lfmmi-train` that fine-tune `model` for one epoch."""
    return [
        *("recipe=manifests", "model=huggingface", f"model.name={model}"),
        *(f"data.train={corpus}", f"data.valid={corpus}", "data.batch_seconds=4"),
        *("trainer.max_epochs=1", "trainer.precision=32", "optimizer.lr=0.01"),
        *("lfmmi.callbacks.prefix_curves.utterances=0", "lfmmi.callbacks.rescoring.lm_scale=1"),
        f"out={output_directory}",
    ]


@torch.no_grad()
def compute_transformers_scores(directory, audio):
    """Return the reference (T, V) log probabilities, computed as in the `transformers` docs."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(directory)
    inputs = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    model = transformers.AutoModelForCTC.from_pretrained(directory).eval()
    logits = model(**inputs).logits[0]
    if "attention_mask" in inputs and len(mask := inputs.attention_mask[0]) == len(logits):
        logits = logits[mask.bool()]  # The extractor has padded the clip to an even length.
    return logits.log_softmax(dim=1)
