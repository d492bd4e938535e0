# @package _global_
# The network and training schedule of recipe=an4.
defaults:
  - tdnn
  - _self_

trainer:
  max_epochs: 150
  check_val_every_n_epoch: 5
