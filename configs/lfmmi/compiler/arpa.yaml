# An existing n-gram LM as the denominator. This instantiates the compiler, without transcripts.
_target_: lfmmi_plugin.GraphCompiler
_convert_: all
lexicon:
  _target_: lfmmi_plugin.Lexicon.from_file
  path: ???
token_lm: null # an ARPA file over the units
word_lm: null # or one over the words
topology: ctc
silence: null
end_token: false
