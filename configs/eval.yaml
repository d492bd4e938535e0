# recipes/cli/schema.py has the type of each option.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: null # written by lfmmi-train
model:
  name: null # instead of a checkpoint: a CTC model on the Hugging Face hub, or its directory
  _target_: null # for a checkpoint of model=custom: the class used in training
cuts: null # a manifest or data directory, as for lfmmi-train; its texts are the references
audio: null # or an audio file, a directory of them, or a list of either
allow_commands: false # true runs the shell commands that a manifest or wav.scp gives for audio
out: runs/eval

align: false # align the references to the audio, instead of decoding
lattices: false # also write each utterance's final lattice
doubts: 100 # the number of lowest-confidence references to list; 0 skips the curves
unit: trained # or word, or character
device: cpu

# Options of TwoPassDecoder. "trained" takes the value that validation used, or else the default.
decode:
  lm: trained
  open_vocabulary: trained
  hotwords: trained # or a list, or a file with a phrase per line and an optional :weight
  beam: trained
  max_active: trained
  lattice_beam: trained
  max_arcs: trained
  acoustic_scale: trained
  lm_scale: trained # validation's first-pass scale, and for the final lattices its selected scale
  word_penalty: trained # likewise
  rescore_lm: trained
  rescore_weight: trained
  method: trained
  nbest: trained
  max_rescored_arcs: trained
  calibration: trained # validation's weights for word confidences; null selects the defaults

exit: # early exit; null disables it
  rule: trained # or a node such as {_target_: lfmmi_plugin.Margin, nats: 4}
  threshold: trained # the rule's threshold, as selected in validation
  propose: trained # or a node, or null for no proposals
  grammar: trained
  lm: trained
  open_vocabulary: trained
  out_of_grammar: trained
  beam: trained
  max_active: trained
  commit: trained

hydra:
  run:
    dir: ${out}
  sweep: # Each job's out is a numbered subdirectory of this one.
    dir: ${out}
  output_subdir: .hydra-eval # so that evaluating into a training directory keeps its .hydra
  help:
    header: "Decode with a trained model, as in: lfmmi-eval checkpoint=best.ckpt audio=clip.wav\n"
