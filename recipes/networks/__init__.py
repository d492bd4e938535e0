"""The networks that the commands can train, one for each option of the group `model`.

base         the interface of every network, and the base class of those trained from scratch
tdnn         the small built-in network
custom       a user-defined class
pretrained   a Hugging Face CTC model
top_layers   running only its top layers, so that the output of the frozen layers can be cached
segmentation splitting a recording at its pauses, for such a model
alphabet     the units of a new output layer for it
hub          loading such a model, describing it in a checkpoint, and exporting it
"""
