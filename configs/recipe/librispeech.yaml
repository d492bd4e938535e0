# @package _global_
# Read English, with characters as units: a starting point, not tuned. Set data.root.
defaults:
  - override /model: tdnn_librispeech
  - _self_

out: runs/librispeech

prepare:
  _target_: lfmmi_plugin.recipes.librispeech.prepare
  folder: ${out}/data
  root: ${data.root}
  train: [train-clean-100] # subdirectories of data.root
  valid: [dev-clean]
  test: [test-clean]

data:
  root: ???
  train: ${prepare.folder}/train.jsonl.gz
  valid: ${prepare.folder}/valid.jsonl.gz
  test: ${prepare.folder}/test.jsonl.gz
  batch_seconds: 300.0
  num_workers: 2

word_lm_orders: [3]

lfmmi:
  callbacks:
    rescoring:
      lm: ${out}/lm/3gram.arpa
      lm_scales: [0.5, 0.75, 1.0, 1.25, 1.5]
    early_exit: null # Early exit is intended for commands and short queries.
