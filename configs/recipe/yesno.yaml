# @package _global_
# Sixty clips of yes and no. Set data.root to the directory waves_yesno.
defaults:
  - /prepared
  - override /model: tdnn_yesno
  - override /lfmmi/compiler: lexicon
  - _self_

out: runs/yesno

prepare:
  _target_: lfmmi_plugin.recipes.yesno.prepare
  root: ${data.root}

data:
  root: ???
  batch_seconds: 20.0

features:
  num_mel_bins: 23

augment:
  noise: 0.5 # A few clips are much noisier than the rest.

trainer:
  max_epochs: 160
  check_val_every_n_epoch: 10
