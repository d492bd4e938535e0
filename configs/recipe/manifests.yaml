# @package _global_
# Your own corpus, with characters as units. Set data.train, data.valid and, if any, data.test.
word_lm_orders: [2]

lfmmi:
  callbacks:
    rescoring:
      lm: ${out}/lm/2gram.arpa
