# recipes/cli/schema.py has the type and the range of each option.
defaults:
  - lfmmi/compiler: characters
  - lfmmi/loss: default
  - lfmmi/callbacks/prefix_curves: default
  - lfmmi/callbacks/rescoring: default
  - lfmmi/callbacks/early_exit: default
  - _self_
  - model: tdnn # or huggingface, or custom. Its file has model.*, optimizer.* and any features.*.
  - recipe: ???
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: runs/train # the output directory
seed: 0
resume: null # a checkpoint, or "last" for the run that started last under out
monitor: null # the tag that selects the best checkpoint; null is val/wer or val/cer
monitor_mode: null # max if monitor is a custom tag for which higher is better
blank_prior: true # initialise an untrained network's blank bias from the fraction of blank frames
validate_first: false # also validate the untrained model, so that the curves start at step 0

prepare: null # a function that writes the manifests, for corpora that have none

data:
  root: null # the corpus directory of a recipe
  train: ??? # lhotse CutSets or Shar directories, NeMo manifests, or Kaldi data directories
  valid: ???
  test: null
  allow_commands: false # true runs the shell commands that a manifest or wav.scp gives for audio
  cache: ${out}/features
  batch_seconds: 40.0 # the maximum audio duration of a batch
  num_workers: 0 # processes that load batches

word_lm_orders: [] # for each N, ${out}/lm/Ngram.arpa is estimated from the training transcripts

lfmmi:
  loss: {} # see lfmmi/loss/default.yaml
  callbacks:
    prefix_curves:
      output_dir: ${out}
    rescoring:
      output_dir: ${out}
    early_exit: # null disables it
      lm: ${..rescoring.lm}
      unit: ${..rescoring.unit}
      every_n_runs: 5
      output_dir: ${out}

trainer: # arguments of Lightning's Trainer; add others as in +trainer.accumulate_grad_batches=2
  max_epochs: 50
  accelerator: auto
  devices: 1
  gradient_clip_val: 5.0
  log_every_n_steps: 10
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  enable_progress_bar: true

hydra:
  run:
    dir: ${out}
  sweep: # Each job's out is a numbered subdirectory of this one.
    dir: ${out}
  help:
    header: "Train a speech recogniser with LF-MMI, as in: lfmmi-train recipe=demo out=runs/demo\n"
