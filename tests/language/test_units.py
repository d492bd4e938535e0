"""Word pieces, custom unit tables, silence, pronunciation probabilities and unspaced scripts."""

import copy
import math
import pickle

import pytest
import sentencepiece
import torch
from language_cases import TEXTS, train_sentencepiece
from oracles import assert_nearly_equal
from word_lm_cases import LEXICON

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, LFMMILoss, align, load_compiler


def create_one_hot_batch(compiler, units):
    """Return scores and lengths for one of `units` per frame. "+" selects the second output."""
    path = [compiler.outputs.index(u.rstrip("+")) + u.endswith("+") for u in units]
    return 30 * torch.eye(compiler.num_outputs)[path][None], [len(path)]


def test_word_piece_loss_and_decoding_work_after_serialization(tmp_path):
    model = train_sentencepiece(tmp_path / "bpe.model")
    lexicon = Lexicon.from_sentencepiece(tmp_path / "bpe.model")
    assert lexicon.units == ["<blk>", *model.id_to_piece(list(range(24)))]
    assert lexicon["flint"] == [model.encode("flint", out_type=str)]
    assert lexicon["ñ"] == [["▁", "<unk>"]]

    loss = LFMMILoss(GraphCompiler.from_texts(TEXTS, lexicon=lexicon))
    frames = [u for piece in model.encode("stop the fan", out_type=str) for u in (piece, "<blk>")]
    copies = load_compiler(loss.state_dict()), pickle.loads(pickle.dumps(loss)).compiler
    for compiler in loss.compiler, copy.deepcopy(loss).compiler, *copies:
        batch = create_one_hot_batch(compiler, frames)
        assert LFMMILoss(compiler)(*batch, ["stop the fan"]).log_posterior > -1e-3
        assert Decoder(compiler).best_paths(*batch)[0].text == "stop the fan"
        assert compiler.lexicon["flint"] == lexicon["flint"]


def test_from_lang_reads_bpe_directory(tmp_path):
    model = train_sentencepiece(
        tmp_path / "bpe.model",
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
    )
    names = [*model.id_to_piece(list(range(24))), "#0", "#1"]
    (tmp_path / "tokens.txt").write_text("".join(f"{name} {i}\n" for i, name in enumerate(names)))
    assert Lexicon.from_sentencepiece(tmp_path / "bpe.model").units == names[:24]
    assert Lexicon.from_lang(tmp_path).units == names[:24]
    (tmp_path / "lexicon.txt").write_text(
        f"on {' '.join(model.encode('on', out_type=str))}\n<UNK> <unk>\n"
    )
    lexicon = Lexicon.from_lang(tmp_path)
    assert (list(lexicon), lexicon["fan"]) == (["on", "<UNK>"], [model.encode("fan", out_type=str)])


def test_from_lang_reads_phone_directory(tmp_path):
    (tmp_path / "tokens.txt").write_text("<eps> 0\nSIL 1\nY 2\nN 3\n#0 4\n#1 5\n")
    (tmp_path / "lexicon.txt").write_text("<SIL> SIL\nYES Y\nNO N\n<UNK> SIL\n")
    compiler = GraphCompiler.from_texts(
        ["YES NO"], lexicon=Lexicon.from_lang(tmp_path), silence="SIL"
    )
    assert compiler.outputs == ["<eps>", "SIL", "Y", "N"]
    with pytest.raises(ValueError, match=r"tokens\.txt: the file does not exist"):
        Lexicon.from_lang(tmp_path / "elsewhere")


def test_truncated_sentencepiece_model_is_rejected(tmp_path, write):
    train_sentencepiece(tmp_path / "bpe.model", normalization_rule_name="identity")
    content = (tmp_path / "bpe.model").read_bytes()
    for length in range(len(content)):
        with pytest.raises(ValueError, match="truncated"):
            Lexicon.from_sentencepiece(write(content[:length]))


def test_public_unit_tables_and_models_load(data):
    directory = data / "lexicons"
    model = directory / "wenet_librispeech_unigram5000.model"
    table = directory / "wenet_librispeech_units.txt"
    lexicon = Lexicon.from_sentencepiece(model, units=table)
    assert (len(lexicon.units), lexicon.units[lexicon.blank], lexicon.units[-1]) == (
        5002,
        "<blank>",
        "<sos/eos>",
    )
    expected = sentencepiece.SentencePieceProcessor(str(model)).encode("PLATYPUSES", out_type=str)
    assert lexicon["PLATYPUSES"] == [expected]
    chinese = Lexicon.from_characters(["你好"], units=directory / "icefall_aishell_tokens.txt")
    assert (len(chinese.units), chinese.blank) == (6254, 0)


@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
@pytest.mark.parametrize("units", [["b", "a", "<blank>"], ["b", "<pad>", "</s>", "a", "#0"]])
def test_custom_unit_table_only_permutes_outputs(units, topology):
    options = {"topology": topology, "silence": "S", "end_token": True}
    default_compiler = GraphCompiler.from_texts(["x w", "z"], lexicon=LEXICON, **options)
    custom_compiler = GraphCompiler(
        Lexicon(**LEXICON.settings() | {"units": units, "blank": None}),
        default_compiler.token_lm,
        **options,
    )
    scores = 3 * torch.randn(1, 9, custom_compiler.num_outputs)
    names = ["<blk>" if name in ("<blank>", "<pad>") else name for name in custom_compiler.outputs]
    permutation = [
        names.index(name) + (default_compiler.outputs[:i][-1:] == [name])
        for i, name in enumerate(default_compiler.outputs)
    ]
    pairs = (
        (custom_compiler, scores),
        (default_compiler, scores[:, :, permutation]),
        (load_compiler(LFMMILoss(custom_compiler).state_dict()), scores),
    )
    losses = [LFMMILoss(c)(s, [9], ["x w"]).curves.predictive for c, s in pairs]
    assert_nearly_equal(losses[0], losses[1])
    assert_nearly_equal(losses[2], losses[1])
    first, second, _ = (Decoder(c, beam=math.inf).best_paths(s, [9])[0] for c, s in pairs)
    assert (first.times, first.am_score) == (second.times, pytest.approx(second.am_score))


def test_blank_at_last_index_matches_torch_ctc():
    lexicon = Lexicon.from_characters(["ab"], units=[" ", "a", "b", "<blk>"])
    loss = LFMMILoss(
        GraphCompiler.from_texts(["ab"], lexicon=lexicon),
        mmi_weight=0,
        ctc_weight=1,
        reduction="sum",
    )
    scores = torch.randn(1, 8, 4).log_softmax(dim=2)
    expected = torch.nn.functional.ctc_loss(
        scores[0], torch.tensor([1, 1, 2, 0]), [8], [4], 3, "sum"
    )
    torch.testing.assert_close(loss(scores, [8], [[1, 1, 2, 0]]).loss, expected)


@pytest.mark.parametrize(
    "content",
    [
        "<blk> 0\nb 2\na 1\n",
        "\ufeff<blk>\t0\r\n\r\na\t1\r\nb\t2\r\n#0\t3\r\n",
        "<blk>\na\nb\n",
        "# my units\n<blk>\n\na\nb\n",
        "# my units\n<blk> 0\na 1\nb 2",
    ],
)
def test_unit_table_file_variants_parse(write, content):
    assert Lexicon({"x": [["a"]]}, units=write(content)).units == ["<blk>", "a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<blk> 0\na 2\n", "no unit has the index 1"),
        ("<blk> 0\na 1\na 2\n", r"file.txt:3: the unit 'a' is listed twice"),
        ("<blk> 0\na one\n", r"file.txt:2: expected a unit and its index"),
        ("<blk>\n \na\n", r"file.txt:2: this white space could be a unit"),
        ("<blk>\na\na\n", r"file.txt:3: the unit 'a' is listed twice"),
        ("<blk>,0\na,1\n", "file.txt:1: the file appears to be CSV"),
        ("", "contains no units"),
        ("a 0\nb 1\n", "Set blank="),
        ("<blk> 0\nb 1\n", "spellings use 'a', which units lacks"),
    ],
)
def test_invalid_unit_tables_are_rejected(write, content, message):
    with pytest.raises(ValueError, match=message):
        Lexicon({"x": [["a"]]}, units=write(content))


@pytest.mark.parametrize("content", [b"", b"not a model", b"\n\x0e\n\x05<unk>"])
def test_invalid_sentencepiece_file_is_rejected(write, content):
    with pytest.raises(ValueError, match=r"file\.txt: the file is not a SentencePiece model"):
        Lexicon.from_sentencepiece(write(content))


@pytest.mark.parametrize(
    ("topology", "frames"),
    [
        ("ctc", "S <blk> g o S <blk> n o <eou>"),
        ("hmm", "S S g o S S n o <eou>"),
        ("chain", "S S+ g o S S+ n o <eou>"),
    ],
)
def test_word_times_exclude_silence_and_end_token(topology, frames):
    lexicon = Lexicon({"go": [["g", "o"]], "no": [["n", "o"]]})
    compiler = GraphCompiler.from_texts(
        ["go no"], lexicon=lexicon, topology=topology, silence="S", end_token=True
    )
    batch = create_one_hot_batch(compiler, frames.split())
    for tested_compiler in compiler, compiler.with_grammar(["go no", "no"]):
        for (best,) in (
            Decoder(tested_compiler).best_paths(*batch),
            align(tested_compiler, *batch, ["go no"]),
        ):
            assert (best.words, best.times, best.am_score) == (["go", "no"], [(2, 4), (6, 8)], 270)
            assert not best.partial


def test_pronunciation_probabilities_apply_in_decoding_but_not_under_a_token_lm(write):
    weighted = Lexicon.from_file(write("read 1.0 R I\nread 0.1 R E\nred 0.5 R E\nred 1.0 R A\n"))
    assert weighted.probabilities("read") == (1.0, 0.1)
    compilers = [
        GraphCompiler.from_texts(["read red"], lexicon=x) for x in (weighted, Lexicon(weighted))
    ]
    batch = create_one_hot_batch(compilers[0], ["R", "E"])
    assert_nearly_equal(
        *(
            LFMMILoss(tested_compiler)(*batch, ["read"]).log_posterior
            for tested_compiler in compilers
        )
    )
    ranked = (
        Decoder(load_compiler(LFMMILoss(compilers[0]).state_dict())).lattices(*batch)[0].nbest(2)
    )
    assert [(h.text, h.am_score) for h in ranked] == [
        ("red", pytest.approx(60 + math.log(0.5))),
        ("read", pytest.approx(60 + math.log(0.1))),
    ]


def test_unspaced_scripts_are_segmented():
    compiler = GraphCompiler.from_texts(["开灯", "关灯吧", "请 开门"])
    batch = create_one_hot_batch(compiler, ["关", "门", "<blk>", "吧"])
    assert Decoder(compiler).best_paths(*batch)[0].words == ["关", "门", "吧"]
    assert LFMMILoss(compiler)(*batch, ["关门吧"]).log_posterior > -1e-3
    assert Lexicon.from_characters(["开 灯", "关灯 吧"]).spaces

    entries = {"开": [["k"]], "开灯": [["k", "d"]], "吧": [["b"]]}
    assert Lexicon(entries, spaces=False).split("开开灯吧 开") == ["开", "开灯", "吧", "开"]
    with pytest.raises(ValueError, match="pass spaces=False"):
        GraphCompiler.from_texts(["开灯吧"], lexicon=Lexicon(entries))


def test_checkpoint_with_mismatched_options_is_rejected():
    losses = [LFMMILoss(GraphCompiler.from_texts(["a"], end_token=x)) for x in (True, False)]
    with pytest.raises(ValueError, match="trained with end_token=True"):
        losses[1].load_state_dict(losses[0].state_dict())
