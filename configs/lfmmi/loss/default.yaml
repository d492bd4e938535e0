# Instantiate with compiler=...
_target_: lfmmi_plugin.LFMMILoss
_convert_: all
prefix_weight: 0.0
ctc_weight: 0.0
mmi_weight: 1.0
l2_weight: 0.0
acoustic_scale: null # null is 1
den_scale: 1.0
boost: 0.0
ctc_warmup: null # training batches; null is 300 under a topology without a blank, and otherwise 0
reduction: frame_mean
frame_shift: null # seconds per output frame
backend: auto
threads: null # CPU threads; null is torch's thread count, or the cores divided among the ranks
