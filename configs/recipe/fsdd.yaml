# @package _global_
# The Free Spoken Digit Dataset: a causal model that is trained for early exit. Set data.root.
defaults:
  - /prepared
  - override /model: tdnn_fsdd
  - override /lfmmi/compiler: grammar
  - _self_

out: runs/fsdd
blank_prior: false # The recipe was tuned and measured without it.
monitor: val/prefix_loss

prepare:
  _target_: lfmmi_plugin.recipes.fsdd.prepare
  root: ${data.root}
  test_speaker: null # test on all clips of this speaker, who is then excluded from the other sets
  left_out: [] # digits that only the test set has, such as [four, nine]
  noise: 600 # training clips with no speech
  non_words: 0 # training clips of other speech, spliced from the digits; 1800 rejects most other words
  other_speech: null # a directory of any other speech, for more varied non-words and room noise

data:
  root: ???
  batch_seconds: 16.0

augment:
  tempo: 0.15
  warp: 0.03
  ripple: 0.01
  gain: 0.5
  tilt: 0.2
  band_masks: 1
  band_width: 0.1
  time_masks: 0.0

optimizer:
  weight_decay: 0.3

lfmmi:
  compiler:
    _target_: lfmmi_plugin.recipes.fsdd.build_compiler
    out_of_grammar: 0.01
    lexicon: {_target_: lfmmi_plugin.Lexicon.from_file}
  loss:
    prefix_weight: 5.0
    reduction: mean
  callbacks:
    early_exit:
      every_n_runs: 1
      error_budget: 0.015 # 420 validation clips certify this with two added errors

trainer:
  max_epochs: 150
  check_val_every_n_epoch: 10
