# @package _global_
# The CMU census corpus: spelled names, numbers and dates. Without data.root it is downloaded.
defaults:
  - /prepared
  - override /model: tdnn_an4
  - override /lfmmi/compiler: lexicon
  - _self_

out: runs/an4
blank_prior: false # The recipe was tuned and measured without it.

prepare:
  _target_: lfmmi_plugin.recipes.an4.prepare
  root: ${data.root}

word_lm_orders: [2, 4]

lfmmi:
  callbacks:
    rescoring:
      lm: ${out}/lm/2gram.arpa
      rescore_lm: ${out}/lm/4gram.arpa
      lm_scales: [0.5, 0.75, 1.0, 1.25, 1.5, 2.0]
