# @package _global_
# The network of recipe=yesno.
defaults:
  - tdnn
  - _self_

model:
  channels: 8
  width: 64
  dilations: [1, 2, 4, 6] # Each unit is a word, so the receptive field must cover one.
  look_ahead: [1, 2, 4, 6]
