# @package _global_
# For the networks that start from random weights, and take log-mel features.
features:
  sampling_rate: null # null uses the sampling rate of the training audio
  num_mel_bins: 40
  frame_shift: 0.01 # seconds

augment: # documented in recipes/data/augment.py; 0 disables an option
  tempo: 0.2
  warp: 0.08
  ripple: 0.03
  gain: 0.8
  tilt: 0.5
  band_masks: 2
  band_width: 0.15
  time_masks: 1.5
  time_width: 4
  noise: 0.0

optimizer:
  lr: 1.0e-2
  weight_decay: 0.15
  warmup: 0.15 # the fraction of training over which the learning rate rises
