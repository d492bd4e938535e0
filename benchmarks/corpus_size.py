"""Time and memory for a training set of LibriSpeech's size, and for an hour-long recording.

Each row runs in a new process on one thread. Memory is read from /proc, so it needs Linux.
"""

import io
import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from batches import (
    build_subword_lexicon,
    generate_chinese_texts,
    generate_english_texts,
    load_phone_lexicon,
)

from lfmmi_plugin import GraphCompiler

DEMO_DIRECTORY = Path("runs/benchmarks/demo")


COMPILER_INPUTS = {
    "Characters": lambda: (generate_english_texts(), {}),
    "Phones with silence": lambda: (
        generate_english_texts(),
        {"lexicon": load_phone_lexicon(), "silence": "SIL"},
    ),
    "500 pieces": lambda: (generate_english_texts(), {"lexicon": build_subword_lexicon(500)}),
    "5,000 pieces": lambda: (generate_english_texts(), {"lexicon": build_subword_lexicon(5000)}),
    "5,000 Chinese characters": lambda: (generate_chinese_texts(), {}),
    "Words": lambda: (generate_english_texts(), {"lexicon": load_phone_lexicon(), "level": "word"}),
}


def read_memory_megabytes(field: str) -> float:
    """Read `field` of /proc/self/status: VmRSS is the resident memory, and VmHWM its peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def measure_from_texts(name: str) -> str:
    texts, options = COMPILER_INPUTS[name]()
    GraphCompiler.from_texts(texts[:20], **options)  # This loads the kernels.
    before, start = read_memory_megabytes("VmRSS"), time.process_time()
    compiler = GraphCompiler.from_texts(texts, **options)
    seconds, peak = time.process_time() - start, read_memory_megabytes("VmHWM")
    bigram_count = len((compiler.token_lm or compiler.word_lm).ngrams()[1].words)
    return f"| {name} | {bigram_count:,} | {seconds:.1f} | {peak - before:,.0f} | {peak:,.0f} |"


def write_hour_recordings(directory: Path) -> None:
    """Repeat the demo's test set for an hour: at 16 kHz with a manifest, and at 48 kHz stereo."""
    import soundfile
    import soxr
    from lhotse import load_manifest

    cuts = list(load_manifest(DEMO_DIRECTORY / "data/test.jsonl.gz"))
    audio = np.concatenate([cut.load_audio()[0] for cut in cuts])
    stereo = soxr.resample(audio, 16000, 48000)[:, None].repeat(2, axis=1)
    repeats = round(3600 * 16000 / len(audio))
    for name, samples, rate in ("mono", audio[:, None], 16000), ("stereo", stereo, 48000):
        with soundfile.SoundFile(directory / f"{name}.wav", "w", rate, samples.shape[1]) as file:
            for _ in range(repeats):
                file.write(samples)
    entry = {
        "audio_filepath": str(directory / "mono.wav"),
        "duration": repeats * len(audio) / 16000,
        "text": " ".join([cut.supervisions[0].text for cut in cuts] * repeats),
    }
    (directory / "hour.json").write_text(json.dumps(entry) + "\n")


def measure_evaluation(name: str, *options: str) -> str:
    from lfmmi_plugin.recipes.cli.evaluate import main

    torch.set_num_threads(1)
    sys.argv[1:] = [f"checkpoint={DEMO_DIRECTORY}/checkpoints/best.ckpt", *options]
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        main()
    return f"| {name} | {time.process_time() - start:.0f} | {read_memory_megabytes('VmHWM'):,.0f} |"


def write_large_corpora(directory: Path) -> dict[str, Path]:
    """Write 100,000 short WAV files, and a corpus with their durations in each format."""
    import soundfile
    from lhotse import Recording, SupervisionSegment

    (directory / "clips").mkdir()
    soundfile.write(clip := directory / "clip.wav", np.zeros(800), 16000)
    cut = Recording.from_file(clip).to_cut()
    cut.supervisions = [SupervisionSegment("clip", "clip", 0, 0.05, text=(text := "go on " * 10))]
    line_templates = {
        "nemo.json": json.dumps(
            {"audio_filepath": "clips/clip.wav", "duration": 0.05, "text": text}
        ),
        "cuts.jsonl": json.dumps(cut.to_dict()).replace('"clip"', '"{}"'),
        "wav.scp": f"{{}} {directory}/clips/clip.wav",
        "text": f"{{}} {text}",
        "utt2dur": "{} 0.05",
        "train.tsv": f"ann\tclip.wav\t{text}",
        "clip_durations.tsv": "clip.wav\t50",
    }
    names, content = [f"{i:06}" for i in range(100_000)], clip.read_bytes()
    for name in names:
        (directory / f"clips/{name}.wav").write_bytes(content)
    for file_name, template in line_templates.items():
        header = "client_id\tpath\tsentence\n" if file_name == "train.tsv" else ""
        template = template.replace("clip.wav", "{}.wav") + "\n"
        lines = (template.replace("{}", name) for name in names)
        (directory / file_name).write_text(header + "".join(lines))
    return {
        "NeMo": directory / "nemo.json",
        "lhotse": directory / "cuts.jsonl",
        "Kaldi, with `utt2dur`": directory,
        "Common Voice, with `clip_durations.tsv`": directory / "train.tsv",
    }


def measure_reading(name: str, path: Path) -> str:
    from lfmmi_plugin.recipes.manifests import read_utterances

    start = time.process_time()
    cuts = read_utterances(path)
    return f"| {name} | {len(cuts):,} | {time.process_time() - start:.1f} |"


def run_in_subprocess(function, *arguments) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(pool.submit(function, *arguments).result(), flush=True)


def measure_large_corpora() -> None:
    print("| `read_utterances` | Utterances | CPU seconds |")
    with TemporaryDirectory() as directory:
        for name, path in write_large_corpora(Path(directory)).items():
            run_in_subprocess(measure_reading, name, path)


def main() -> None:
    measure_large_corpora()
    print("| `from_texts` | Bigrams | CPU seconds | MB added | MB of the process |")
    for name in COMPILER_INPUTS:
        run_in_subprocess(measure_from_texts, name)
    if not (DEMO_DIRECTORY / "results.json").exists():
        train = "-m", "lfmmi_plugin.recipes.cli.train", "recipe=demo", f"out={DEMO_DIRECTORY}"
        subprocess.run([sys.executable, *train], check=True, stdout=subprocess.DEVNULL)
    print("| `lfmmi-eval` on an hour | CPU seconds | MB of the process |")
    with TemporaryDirectory() as directory:
        write_hour_recordings(Path(directory))
        for name, source in {
            "16 kHz": f"audio={directory}/mono.wav",
            "48 kHz, stereo": f"audio={directory}/stereo.wav",
            "16 kHz, with its transcript": f"cuts={directory}/hour.json",
        }.items():
            run_in_subprocess(measure_evaluation, name, source, f"out={directory}/out")


if __name__ == "__main__":
    main()
