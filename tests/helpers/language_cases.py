"""Small lexicons, language models and tokenizers."""

import gzip
import io
import unicodedata

import sentencepiece

KALDI_LEXICON = "'tis T IH Z\ncafé K AE F\ncafé K AH F\n"


LEXICON_FORMATS = {
    "kaldi": KALDI_LEXICON,
    "kaldi with probabilities": "'tis 1 T IH Z\ncafé 1.0 K AE F\ncafé 2e-1 K AH F\n",
    "kaldi with integer probabilities": "'tis 1 T IH Z\ncafé 1 K AE F\ncafé 1 K AH F\n",
    "kaldi with disambiguation": KALDI_LEXICON.replace("Z", "Z #1"),
    "cmudict": ";;; # notes\n'tis  T IH Z # old\ncafé  K AE F\ncafé(2)  K AH F\n",
    "htk": "<s> [] sil\n</s> [] sil\n\\'tis [tis] T IH Z\ncaf\\303\\251 K AE F\ncafé K AH F",
    "mfa": "'tis\tT IH Z\ncafé\t0.9\t0.1\t1.04\t1\tK AE F\ncafé\t0.1\t0.0\t1.0\t0.9\tK AH F\n",
    "windows": "\ufeff" + KALDI_LEXICON.replace("\n", " \r\n\r\n"),
    "joined files": KALDI_LEXICON.replace("café", "\ufeffcafé"),
    "comments": "# my words\n#more\n" + KALDI_LEXICON,
    "column titles": "Word\tPronunciation\n" + KALDI_LEXICON,
    "titles and probabilities": "word prob phones\n" + KALDI_LEXICON.replace(" K", " 0.5 K"),
    "repeated lines": KALDI_LEXICON + KALDI_LEXICON,
    "decomposed": unicodedata.normalize("NFD", KALDI_LEXICON),
    "gzip": gzip.compress(KALDI_LEXICON.encode()),
}


ARPA = """\\data\\
ngram 1=4
ngram 2=1

\\1-grams:
-99\t<s>
-1\t</s>
-0.69897\ta
-0.15490\tbé\t-0.69897

\\2-grams:
-0.09691\tbé </s>

\\end\\
"""


TEXTS = ["turn on the light", "turn off the fan", "stop the light", "then turn on"]


def train_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        vocab_size=24,
        model_type="bpe",
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
