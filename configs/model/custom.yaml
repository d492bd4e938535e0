# @package _global_
# A user-defined network, built as Class(num_inputs=..., num_outputs=..., **the other keys of model),
# and its forward(inputs, lengths) returns (batch, frames, num_outputs) scores and their lengths.
defaults:
  - /from_scratch
  - _self_

model:
  _target_: ??? # such as my_package.MyNetwork

optimizer:
  lr: 2.0e-3
