"""Stream an audio file to a checkpoint of `lfmmi-train` in 100 ms chunks, until an early exit.

A voice agent would start its reply on a proposal, and cancel it if the proposal is withdrawn.

python examples/stream.py runs/demo/checkpoints/best.ckpt runs/demo/data/audio/test-0000.wav
"""

import argparse

import soundfile
import soxr

from lfmmi_plugin import ProposalEvent
from lfmmi_plugin.recipes.listening import ScoreStream
from lfmmi_plugin.recipes.trained import TrainedModel


def print_events(events: list[ProposalEvent]) -> None:
    for event_type, words, time in events:
        print(f"{time:5.2f} s  proposal {event_type}: {' '.join(words)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("audio")
    arguments = parser.parse_args()

    model = TrainedModel.load(arguments.checkpoint)
    rate = model.extractor.sampling_rate
    channels, file_rate = soundfile.read(arguments.audio, dtype="float32", always_2d=True)
    audio = soxr.resample(channels.mean(axis=1), file_rate, rate)

    score_stream = ScoreStream(model)
    # The decoder uses the rules and thresholds that validation selected.
    exit_stream = model.exit_decoder().stream()
    for start in range(0, len(audio), rate // 10):
        end = min(start + rate // 10, len(audio))
        partial_result = exit_stream.feed(
            score_stream.feed(audio[start:end], last=end == len(audio))
        )
        print(f"{end / rate:5.2f} s  {partial_result.confidence:6.1%}  {partial_result.text}")
        print_events(partial_result.events)
        if partial_result.exited:
            break

    result = exit_stream.finish(len(audio) / rate)
    print_events(result.events)
    print(f"{result.text!r} after {result.time:.2f} s of {len(audio) / rate:.2f} s")


if __name__ == "__main__":
    main()
