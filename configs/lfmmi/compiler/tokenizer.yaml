# The units and indices of a pretrained model's tokenizer. Call the result with the training transcripts.
defaults:
  - characters
  - _self_

lexicon:
  _target_: lfmmi_plugin.Lexicon.from_tokenizer
  tokenizer: ??? # a tokenizer.json, vocab.json or .model file, or a directory from save_pretrained
  blank: null # the blank's name or unit index; by default the padding token
  num_outputs: null # the network's output size, if it differs from the tokenizer's vocabulary size
