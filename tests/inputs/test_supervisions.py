"""Batches of lhotse's `K2SpeechRecognitionDataset`, with several supervisions per cut."""

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, Recording, SupervisionSegment
from lhotse.dataset import (
    AudioSamples,
    CutConcatenate,
    K2SpeechRecognitionDataset,
    OnTheFlyFeatures,
    SimpleCutSampler,
)
from torch.utils.data import DataLoader
from toy_model import ToyModel, create_trainer

from lfmmi_plugin import LFMMILoss, RescoringCallback, split_supervisions

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly read CutSet")

# Maps each cut's duration in seconds to its supervisions, as (id, start, duration, text).
CUTS = {
    1.0: [("c", 0.1, 0.9, "on")],
    2.0: [("a", 0.0, 0.5, "go"), ("b", 0.81, 1.19, "no no")],
    0.5: [("d", 0.0, 0.5, "no")],
}
FBANK = OnTheFlyFeatures(Fbank())


@pytest.fixture(scope="module")
def cuts(tmp_path_factory):
    directory, cut_list = tmp_path_factory.mktemp("audio"), []
    for seconds, rows in CUTS.items():
        noise = np.random.default_rng(0).normal(0, 0.1, round(16000 * seconds))
        soundfile.write(path := directory / f"{seconds}.wav", noise, 16000)
        cut_list.append(cut := Recording.from_file(path).to_cut())
        cut.supervisions = [SupervisionSegment(n, cut.id, s, d, text=t) for n, s, d, t in rows]
    return CutSet.from_cuts(cut_list)


def create_dataset(strategy=FBANK, **options):
    return K2SpeechRecognitionDataset(input_strategy=strategy, **{"return_cuts": True} | options)


@pytest.mark.parametrize(("strategy", "subsampling"), [(FBANK, 4), (AudioSamples(), 640)])
def test_loss_and_gradient_match_per_supervision_slices(compiler, cuts, strategy, subsampling):
    supervisions = create_dataset(strategy)[cuts]["supervisions"]
    scores, loss = torch.randn(3, 49, 5, requires_grad=True), LFMMILoss(compiler, reduction="none")
    utterances = split_supervisions(
        scores, supervisions, subsampling=subsampling, lengths=[49, 24, 11]
    )
    result = loss(**utterances)
    assert result.ids == ("a", "b", "c", "d")

    slices = scores[0, :13], scores[0, 20:49], scores[1, 2:24], scores[2, :11]
    pairs = zip(slices, ["go", "no no", "on", "no"], strict=True)
    expected = torch.cat([loss(tensor[None], [len(tensor)], [text]).loss for tensor, text in pairs])
    torch.testing.assert_close(result.loss, expected)
    gradients = [torch.autograd.grad(tensor.sum(), scores) for tensor in (result.loss, expected)]
    torch.testing.assert_close(*gradients)


def test_ids_are_preserved_by_cut_concatenation_and_duplication(cuts):
    def get_ids(batch):
        scores = batch["inputs"][:, ::4]
        return split_supervisions(scores, batch["supervisions"], subsampling=4)["ids"]

    concatenated = create_dataset(cut_transforms=[CutConcatenate(gap=0.1, duration_factor=3)])[cuts]
    texts = {name: text for rows in CUTS.values() for name, *_, text in rows}
    assert len(concatenated["inputs"]) == 1
    assert (
        dict(zip(get_ids(concatenated), concatenated["supervisions"]["text"], strict=True)) == texts
    )

    *_, duplicated = SimpleCutSampler(cuts, max_cuts=1, world_size=2, rank=1)
    assert "_dup" in duplicated[0].id
    assert get_ids(create_dataset()[duplicated]) == ["d"]
    assert get_ids(create_dataset(return_cuts=False)[cuts]) is None


def test_a_supervision_past_the_last_output_frame_is_infeasible(compiler):
    supervisions = {"text": ["go"], "sequence_idx": [0], "start_frame": [96], "num_frames": [4]}
    utterances = split_supervisions(torch.zeros(1, 23, 5), supervisions, subsampling=4)
    with pytest.warns(UserWarning, match="0 frames"):
        assert not LFMMILoss(compiler)(**utterances).feasible.any()


def test_invalid_arguments_raise_specific_errors(cuts):
    batch, scores = create_dataset()[cuts], torch.zeros(3, 50, 5)
    with pytest.raises(ValueError, match=r"'b' ends at frame 100.*subsampling is 2"):
        split_supervisions(scores, batch["supervisions"], subsampling=2)
    with pytest.raises(ValueError, match="refers to 3 cuts but scores has 2"):
        split_supervisions(scores[:2], batch["supervisions"], subsampling=4)
    with pytest.raises(ValueError, match=r"Pass batch\['supervisions'\]"):
        split_supervisions(scores, batch, subsampling=4)


class LhotseModel(ToyModel):
    def training_step(self, batch, *_):
        scores = self.net(batch["inputs"][:, ::4, :5])
        return self.loss(**split_supervisions(scores, batch["supervisions"], subsampling=4)).loss


def test_a_trainer_decodes_each_supervision(compiler, cuts, tmp_path):
    loaders = [
        DataLoader(create_dataset(), None, sampler=SimpleCutSampler(cuts, max_cuts=2)) for _ in "tv"
    ]
    trainer = create_trainer(tmp_path, RescoringCallback(output_dir=tmp_path), max_epochs=1)
    trainer.fit(LhotseModel(compiler), *loaders)
    lines = (tmp_path / "val.hyp").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["a", "b", "c", "d"]
