# @package _global_
# The network of recipe=demo.
defaults:
  - tdnn
  - _self_

model:
  channels: 8
  width: 96
  causal: true
  dilations: [1, 2, 4]
  look_ahead: [1, 0, 0]
