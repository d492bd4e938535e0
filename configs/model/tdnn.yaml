# @package _global_
# A small time-delay network with a fixed look-ahead.
defaults:
  - /from_scratch
  - _self_

model: # documented in recipes/networks/tdnn.py
  channels: 24
  width: 160
  subsampling: 3
  causal: false # true gives the first two layers no look-ahead
  dilations: [1, 2, 2, 3]
  look_ahead: [1, 2, 2, 2]
  dropout: 0.1
