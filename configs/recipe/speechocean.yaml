# @package _global_
# Adapts wav2vec 2.0 to the accents of speechocean762's adult speakers. Set data.root.
defaults:
  - override /model: wav2vec2
  - _self_

out: runs/speechocean

prepare:
  _target_: lfmmi_plugin.recipes.speechocean.prepare
  folder: ${out}/data
  root: ${data.root}

data:
  root: ???
  train: ${prepare.folder}/train.jsonl.gz
  valid: ${prepare.folder}/valid.jsonl.gz
  test: ${prepare.folder}/test.jsonl.gz

word_lm_orders: [3]

lfmmi:
  callbacks:
    rescoring:
      lm: ${out}/lm/3gram.arpa
