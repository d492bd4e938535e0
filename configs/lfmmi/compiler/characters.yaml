# Characters as units. Call the result with the training transcripts.
_target_: lfmmi_plugin.GraphCompiler.from_texts
_partial_: true
_convert_: all
level: token # the symbols of the denominator's n-gram LM: token or word
order: 2
max_ngrams: null # prune the LM to this number of n-grams
topology: ctc # or hmm, or chain
silence: null # an optional unit between words, such as SIL
end_token: false
