# @package _global_
# The network of recipe=librispeech.
defaults:
  - tdnn
  - _self_

features:
  num_mel_bins: 80

augment:
  tempo: 0.1

model:
  channels: 32
  width: 512
  dilations: [1, 1, 2, 2, 3, 3, 1, 1, 2, 2, 3, 3]
  look_ahead: [1, 1, 2, 2, 3, 3, 1, 1, 2, 2, 3, 3]

optimizer:
  lr: 2.0e-3
  weight_decay: 0.05
  warmup: 0.1

trainer:
  max_epochs: 40
  check_val_every_n_epoch: 2
