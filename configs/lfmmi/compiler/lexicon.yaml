# The units of a pronunciation lexicon. Call the result with the training transcripts.
defaults:
  - characters
  - _self_

lexicon:
  _target_: lfmmi_plugin.Lexicon.from_file
  path: ???
  unknown: null # the entry that replaces OOV words
  case: null # upper or lower converts the lexicon's words
  units: null # a token table with custom indices
  blank: null
  spaces: true # false splits transcripts into the longest words of the lexicon
