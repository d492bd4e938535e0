# @package _global_
# A pretrained CTC model or encoder, which determines the sampling rate and frame shift.
model:
  name: ??? # on the Hugging Face hub, or a directory from save_pretrained
  new_head: false # true replaces the output layer, for the transcripts' characters. An encoder always gets one.
  trained_layers: auto # the top layers to train: 2, or a third with a new head; null is all
  cache: true # run the frozen layers once, and cache their output under data.cache
  config: {} # overrides of the model's configuration, as in +model.config.hidden_dropout=0.2
  export: ${out}/transformers # the directory for the best weights in transformers' format; null skips it

optimizer:
  lr: auto # 4.0e-4, or 1.0e-4 with a new head, which itself gets 40 times this
  weight_decay: 0.0
  warmup: 0.1

lfmmi:
  loss: # With LF-MMI alone, greedy decoding would get much worse. See docs/advice.md.
    ctc_weight: 3.0
    acoustic_scale: 2.0
  callbacks:
    early_exit: null # The model's scores depend on the full clip.

trainer:
  max_epochs: auto # 3, or 30 with a new head
  precision: auto # bf16-mixed if the hardware supports it, and otherwise 32-true
