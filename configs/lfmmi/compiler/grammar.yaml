# A grammar of the distinct training transcripts. Call the result with the transcripts.
_target_: lfmmi_plugin.GraphCompiler.from_grammar
_partial_: true
_convert_: all
lexicon: null # characters; or a node like that in lexicon.yaml
topology: ctc
silence: null
end_token: false
out_of_grammar: 0.0 # the garbage model's probability; above 0, a model learns to reject other speech
