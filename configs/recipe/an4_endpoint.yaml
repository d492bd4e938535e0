# @package _global_
# Streaming AN4: a causal model with an end token, which learns endpointing.
defaults:
  - an4
  - override /model: tdnn_an4_endpoint
  - _self_

out: runs/an4_endpoint

prepare:
  tail: 2.0 # Training clips get no tail, so the model cannot learn the added noise as an end cue.

lfmmi:
  compiler: {level: word, end_token: true}
  loss: {prefix_weight: 10.0}
  callbacks:
    early_exit:
      lm: null
      every_n_runs: 1
      error_budget: 0.005 # AN4's validation set is too small to certify this, so nothing exits.
      rules:
        main: {_target_: lfmmi_plugin.TrailingBlanks}
        trailing_blanks: null
        end_token: {_target_: lfmmi_plugin.EndOfUtterance}
      # The minimum budget at which validation has a median latency of 0.1 s, and 90% within 0.25 s.
      waste_budget: 0.35
      propose: # Patience skips hypotheses that are best only during their last word.
        _target_: lfmmi_plugin.AllOf
        rules:
          - {_target_: lfmmi_plugin.EndOfUtterance}
          - {_target_: lfmmi_plugin.Patience, frames: 6, curve: ended}

trainer:
  max_epochs: 70
  check_val_every_n_epoch: 35
