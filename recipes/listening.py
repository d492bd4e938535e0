"""A trained model's scores for audio that arrives in chunks."""

import math

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from lfmmi_plugin.utils.validation import LFMMIError, validate_float

from .data.samples import convert_samples
from .trained import LOOK_AHEAD_REQUIRED_MESSAGE, TrainedModel


class ScoreStream:
    """Streaming inference, which emits each frame's scores once later audio cannot change them.

    The network runs on a window that covers its context, so time and memory stay constant. A
    custom network has no known context, and runs on all the audio received so far. The chunks'
    scores, concatenated, equal those of the full clip. Use a new stream for each clip.

    Args:
        model: the result of `TrainedModel.load`.
        look_ahead: the seconds of future audio to wait for, by default `model.look_ahead`.
            A pretrained model depends on the full clip, so it requires a value. Its scores then
            differ from those of the full clip.

    >>> model = TrainedModel.load("runs/demo/checkpoints/best.ckpt")  # doctest: +SKIP
    >>> scores, search = ScoreStream(model), model.exit_decoder().stream()  # doctest: +SKIP
    >>> for chunk in microphone:  # doctest: +SKIP
    ...     if (result := search.feed(scores.feed(chunk))).exited:
    ...         break
    """

    def __init__(self, model: TrainedModel, look_ahead: float | None = None) -> None:
        if (look_ahead := model.look_ahead if look_ahead is None else look_ahead) == math.inf:
            raise LFMMIError(LOOK_AHEAD_REQUIRED_MESSAGE)
        self._model, rate = model, model.extractor.sampling_rate
        self._samples_per_frame = round(model.extractor.frame_shift * rate) * model.net.subsampling
        self._look_ahead_samples = round(validate_float("look_ahead", look_ahead, minimum=0) * rate)
        self._audio_buffer = np.zeros(0, np.float32)  # the samples of the current window
        self._emitted_frame_count = 0  # frames of the window whose scores have been returned

    def feed(self, samples: ArrayLike | Tensor, *, last: bool = False) -> Tensor:
        """Append the chunk `samples`, and return the (frames, V) scores that become final, if any.

        Args:
            samples: an array, tensor or list at `model.extractor.sampling_rate`, with floats
                between -1 and 1 or with integer PCM, such as int16. Its shape is (N,),
                (N, channels) or (channels, N), and the channels are averaged.
            last: whether this chunk ends the clip. If so, all remaining frames are returned too.
        """
        model = self._model
        self._audio_buffer = np.append(self._audio_buffer, convert_samples(samples))
        scores = model.scores([model.extractor.of_samples(self._audio_buffer)])[0][0]
        ready_count = (
            len(scores)
            if last
            else max(
                (len(self._audio_buffer) - self._look_ahead_samples) // self._samples_per_frame, 0
            )
        )
        ready_count = max(min(ready_count, len(scores)), self._emitted_frame_count)
        emitted, context = (
            scores[self._emitted_frame_count : ready_count],
            model.net.context_frames,
        )
        # No later score depends on the stale frames, so their samples are dropped.
        stale_count = 0 if context is None else max(ready_count - context, 0)
        self._audio_buffer = self._audio_buffer[stale_count * self._samples_per_frame :]
        self._emitted_frame_count = ready_count - stale_count
        return emitted
