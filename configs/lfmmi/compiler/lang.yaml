# The units and words of an icefall lang directory. Call the result with the training transcripts.
defaults:
  - characters
  - _self_

lexicon:
  _target_: lfmmi_plugin.Lexicon.from_lang
  folder: ???
  unknown: null
  spaces: true
