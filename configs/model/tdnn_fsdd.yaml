# @package _global_
# The network of recipe=fsdd.
defaults:
  - tdnn
  - _self_

model:
  channels: 24
  width: 192
  subsampling: 2
  causal: true
  dilations: [1, 2, 2, 4]
  look_ahead: [0, 0, 0, 0]
  dropout: 0.25
