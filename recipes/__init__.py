"""`lfmmi-train` and `lfmmi-eval`: one trainer, its networks and a short module per corpus.

an4, demo, fsdd, librispeech, speechocean, yesno   one corpus each; `prepare` writes its manifests
manifests/    readers for lhotse, NeMo, Kaldi, Common Voice and audiofolder corpora
audio/        decoding audio files
data/         features, augmentation and batches, and helpers for `prepare`
networks/     the built-in TDNN, a user-defined class, or a Hugging Face model
cli/          the commands' entry points and options
training/     the implementation of `lfmmi-train`
evaluation/   the implementation of `lfmmi-eval`
trained       `TrainedModel`: a network and its settings, loaded from a checkpoint
listening     `ScoreStream`: streaming inference on audio chunks
"""
