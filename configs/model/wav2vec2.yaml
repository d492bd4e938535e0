# @package _global_
# wav2vec 2.0 Base, trained on 960 hours of read English. Its vocabulary is upper case.
defaults:
  - huggingface
  - _self_

model:
  name: facebook/wav2vec2-base-960h
  config: # On a CPU, these two dropouts take a quarter of a step's time.
    attention_dropout: 0.0
    activation_dropout: 0.0

lfmmi:
  compiler:
    order: 3 # With 32 units, a trigram is cheap.
