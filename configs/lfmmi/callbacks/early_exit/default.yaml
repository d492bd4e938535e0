_target_: lfmmi_plugin.EarlyExitCallback
_convert_: all

rules: # the first is active, and the others are evaluated for comparison; null removes one
  main: {_target_: lfmmi_plugin.PosteriorThreshold}
  margin: {_target_: lfmmi_plugin.Margin}
  patience: {_target_: lfmmi_plugin.Patience}
  trailing_blanks: {_target_: lfmmi_plugin.TrailingBlanks} # These two need the loss's frame_shift.
  kaldi: {_target_: lfmmi_plugin.KaldiEndpoint}
error_budget: null # the maximum WER increase from exiting; validation then sets the thresholds
confidence: 0.9 # the probability that the budgets hold on new data; null meets them on validation data only
propose: null # a node with an earlier-triggering rule, whose proposals may be withdrawn
waste_budget: null # the maximum wrong proposals per utterance; validation then sets that rule's threshold
look_ahead: null # the network's look-ahead in seconds; lfmmi-train measures it

grammar: null # a list of sentences
lm: null # or an ARPA file; with neither, the compiler's word LM or else a word loop
open_vocabulary: null # whether to spell OOV words; null is true, unless lm is the compiler's
out_of_grammar: null # the probability of out-of-grammar speech; null is the compiler's, or the likeliest sentence's
beam: null
max_active: null
commit: null

unit: word # or character
every_n_runs: 1
figure_interval: 30.0 # seconds
output_dir: null
loss: null
name: null
