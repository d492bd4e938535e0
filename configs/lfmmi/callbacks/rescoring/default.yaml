_target_: lfmmi_plugin.RescoringCallback
_convert_: all

lm: null # an ARPA file for the first pass; null is the compiler's word LM, or else a word loop
open_vocabulary: null # whether to decode OOV words; null is true, unless lm is a grammar
hotwords: null # a list of words and phrases to boost, a mapping to their weights, or a file
beam: null # null is 20, or 12 with an open vocabulary
max_active: null
lattice_beam: null # null is 10, or half of beam if that is set
max_arcs: 100000
acoustic_scale: null # null uses the loss's acoustic_scale
lm_scale: null # null is the decoder's default, and lets validation select a value
word_penalty: null # null is 0, and lets validation select a value

rescore_lm: null # an ARPA file, a KenLM binary, or a node that instantiates a NeuralLM or a function
rescore_weight: null # its fraction of the LM score; null is 0.5 for a NeuralLM, and otherwise 1
method: null # one_best, nbest, lattice or posterior; null is inferred from rescore_lm
nbest: 100
max_rescored_arcs: 1000000
lm_scales: null # a list to try in validation; null is half to twice that default, unless lm_scale is set
word_penalties: null # likewise; null is -2 to 2

unit: word # or character
every_n_runs: 1
max_batches: null
examples: 8
figure_interval: 30.0 # seconds
output_dir: null
write: [hyp] # and ctm, lattices
loss: null
name: null
