# @package _global_
# The network of recipe=an4_endpoint.
defaults:
  - tdnn
  - _self_

model:
  causal: true
  dilations: [1, 2, 4, 8]
  look_ahead: [0, 0, 0, 0]
