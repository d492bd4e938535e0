# Word pieces as units. Call the result with the training transcripts.
defaults:
  - characters
  - _self_

lexicon:
  _target_: lfmmi_plugin.Lexicon.from_sentencepiece
  path: ???
  units: null # a token table with custom indices
  blank: null
