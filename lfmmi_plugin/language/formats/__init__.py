"""ARPA files and pronunciation dictionaries.

`arpa.py` validates a model's structure, and delegates byte-level parsing to the compiled code in
`field_parser.py`. `arpa_writer.py` writes models. `lexicon_file.py` reads dictionaries.
"""
