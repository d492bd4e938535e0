# @package _global_
# For recipes whose `prepare` function writes three manifests and a lexicon.
prepare:
  folder: ${out}/data

data:
  train: ${prepare.folder}/train.jsonl.gz
  valid: ${prepare.folder}/valid.jsonl.gz
  test: ${prepare.folder}/test.jsonl.gz

lfmmi:
  compiler:
    lexicon:
      path: ${prepare.folder}/lexicon.txt
