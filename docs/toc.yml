# The site's navigation. A page that is missing here fails `make docs`.
root: README
subtrees:
  - caption: Start
    entries:
      - file: docs/tutorial
      - file: docs/pretrained
      - file: docs/advice
  - caption: Tasks
    entries:
      - file: docs/recipes
      - file: docs/trainers
      - file: docs/curves
      - file: docs/word_scores
      - file: docs/viewing
      - file: docs/language
      - file: docs/decoding
      - file: docs/lattices
      - file: docs/early_exit
      - file: docs/other_toolkits
  - caption: Reference
    entries:
      - file: docs/api/index
        options:
          hidden: false
          maxdepth: 2
        entries:
          - file: docs/api/loss
          - file: docs/api/callbacks
          - file: docs/api/language
          - file: docs/api/graphs
          - file: docs/api/decoding
          - file: docs/api/early_exit
          - file: docs/api/trained
          - file: docs/api/errors
      - file: docs/loss
      - file: docs/graphs
      - file: docs/callbacks
      - file: docs/early_exit_reference
      - file: docs/gpu
      - file: docs/k2
      - file: docs/limits
      - file: docs/internals
      - file: docs/measurements
      - file: CHANGELOG
      - file: CONTRIBUTING
