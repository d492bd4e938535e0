# @package _global_
# Synthetic spoken commands. It needs no download.
defaults:
  - /prepared
  - override /model: tdnn_demo
  - override /lfmmi/compiler: lexicon
  - _self_

out: runs/demo
blank_prior: false # The recipe was tuned and measured without it.
validate_first: true

prepare:
  _target_: lfmmi_plugin.recipes.demo.prepare
  train: 500 # utterances
  valid: 200
  test: 100

data:
  batch_seconds: 16.0

word_lm_orders: [3]

lfmmi:
  compiler:
    end_token: true # "go left" is a prefix of "go left two", so the model must predict the end.
  loss:
    prefix_weight: 5.0
  callbacks:
    early_exit:
      lm: ${out}/lm/3gram.arpa
      error_budget: 0.03 # about the minimum that 200 short utterances can certify
      propose: {_target_: lfmmi_plugin.PosteriorThreshold}
      waste_budget: 0.5
      every_n_runs: 100 # only the first and the last validation
    rescoring: # a word loop, then trigram rescoring
      rescore_lm: ${out}/lm/3gram.arpa
      max_arcs: 5000 # Short commands need few arcs, and the untrained model would reach any limit.
      lm_scales: [0.5, 1.0, 1.5, 2.0, 3.0]

trainer:
  max_epochs: 16
