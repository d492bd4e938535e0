_target_: lfmmi_plugin.PrefixCurveCallback
_convert_: all
utterances: 4 # or a list of ids
doubts: 100 # the number of lowest-confidence transcripts to list
threshold: 0.5
figure_interval: 30.0 # seconds
train_every_n_steps: null
output_dir: null
loss: null
name: null
