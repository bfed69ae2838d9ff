"""Tokenizers: round trips, the graph against Python, and ids that Lingvo gives."""

import collections
import functools
import io

import pytest
import sentencepiece
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lingo.core import assets, base_input_generator, tokenizers
from lingo.core.data.tokenizers import sentence_piece
from lingo.errors import UserError

LINES = ["the cat sat on the mat", "    aaa banana bandana", "naïve café 日本語 日本"] * 5
TEXTS = st.lists(
    st.text() | st.text("the cat and banana  é日本\u2581\0\n\t\r😀\ufffd"), min_size=1, max_size=4
)
AWKWARD = [
    "",
    " ",
    "  a   b ",
    "👩‍👩‍👧 שלום e\u0301 ﬁ",
    "\u2581a\u2581\0",
    "aaaaaaa",
    "<s></s><0x41>",
]
LOSSLESS = {
    "bytes": tokenizers.ByteTokenizer.Params(),
    "characters": tokenizers.CharTokenizer.Params(),
    "pieces": tokenizers.SentencePieceTokenizer.Params(vocab_size=330),
    "pieces without a prefix": tokenizers.SentencePieceTokenizer.Params(add_dummy_prefix=False),
}
LOSSY = {
    "ascii": tokenizers.AsciiTokenizer.Params(),
    "known characters": tokenizers.CharTokenizer.Params(byte_fallback=False),
    "words": tokenizers.VocabFileTokenizer.Params(),
    "letters": tokenizers.VocabFileTokenizer.Params(tokens_delimiter=""),
}


def Learned(params, lines=LINES):
    params = params.Copy()
    for key, value in tokenizers.Propose("t", params, lambda: lines):
        params.Set(**{key.removeprefix("t."): value})
    return params.Instantiate()


@functools.cache
def Built(name):
    tokenizer = Learned((LOSSLESS | LOSSY)[name])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def Run(texts):
        ids = tokenizer.Tokenize(texts)
        return ids, tokenizer.IdsToStrings(ids.to_tensor(), ids.row_lengths())

    return tokenizer, Run


def Listed(tensors):
    return [tensor.numpy().tolist() for tensor in tensors]


@pytest.mark.parametrize("name", LOSSLESS | LOSSY)
@settings(max_examples=20)
@given(TEXTS)
@example(AWKWARD)
@example([""])
@example(["<NOISE>\x01<unk>"])
def test_the_graph_agrees_with_python_and_text_survives(name, texts):
    tokenizer, run = Built(name)
    rows = [tokenizer.Encode(text) for text in texts]
    ids, back = run([text.encode() for text in texts])
    assert tokenizer.encodes_in_graph
    assert ids.to_list() == rows
    assert [text.decode() for text in back.numpy()] == list(map(tokenizer.Decode, rows))
    if name in LOSSLESS:
        assert list(map(tokenizer.Decode, rows)) == texts


def test_stray_bytes_and_ids_give_valid_text():
    tokenizer, ids = Built("bytes")[0], [1, 3 + 0xE6, 3 + 0x97, 3 + 0x41, 999, 2]
    assert tokenizer.Decode(ids) == "\ufffdA\ufffd"
    assert Listed([tokenizer.IdsToStrings([ids], [6])]) == [["\ufffdA\ufffd".encode()]]


def test_ascii_ids_are_lingvos():
    tokenizer = Built("ascii")[0]
    texts = ["Hi é<noise>", "", "abcdefghijklmnop", "<S></s><UNK>~\t"]
    ids, labels, paddings = Listed(tokenizer.StringsToIds(texts, 8))
    assert ids == [
        [1, 12, 13, 3, 0, 0, 4, 2],
        [1, 2, 2, 2, 2, 2, 2, 2],
        [1, 5, 6, 7, 8, 9, 10, 11],
        [1, 1, 2, 0, 36, 0, 2, 2],
    ]
    assert labels == [[*row[1:], 2] for row in ids]
    assert list(map(sum, paddings)) == [1, 7, 0, 2]
    assert list(map(sum, Listed(tokenizer.StringsToIds(texts, 8, False))[2])) == [2, 8, 1, 3]
    assert tokenizer.Decode([1, 5, 2, 49, 72, 73, 75, 77]) == '<s>a</s>"}<epsilon><sorw><unk>'
    unpadded = tokenizers.AsciiTokenizer.Params(pad_to_max_length=False).Instantiate()
    assert Listed(unpadded.StringsToIds(["ab", ""], 8))[0] == [[1, 5, 6], [1, 2, 2]]


def WordsFrom(path, **settings):
    params = tokenizers.VocabFileTokenizer.Params(token_vocab_filepath=path, **settings)
    return params.Instantiate()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_vocabulary_file_gives_lingvos_ids(tmp_path, encoding):
    path = tmp_path / "vocab.txt"
    path.write_text("<s>\t0\n</s>\t1\n<unk>\t2\n\nthe\t4\ncat\t3", encoding, newline="\r\n")
    ids, labels, _ = Listed(WordsFrom(path).StringsToIds(["the  cat The dog"], 6))
    assert (ids, labels) == ([[0, 4, 3, 2, 2, 1]], [[4, 3, 2, 2, 1, 1]])
    assert WordsFrom(path).Decode(range(5)) == "<s> </s> <unk> cat the"
    assert WordsFrom(path, load_token_ids_from_vocab=False).Encode("the cat") == [3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<s>\t0\nthe\n", "line 2: expected a token, a tab and an id"),
        ("a\t0\nb\t0\n", "line 2: the id 0 is listed twice"),
        ("a\t0\na\t1\n", "line 2: 'a' is listed twice"),
        ("<S>\t0\n", "lacks <unk> and </s>"),
    ],
)
def test_a_bad_vocabulary_file_is_named(tmp_path, text, message):
    (path := tmp_path / "vocab.txt").write_text(text)
    with pytest.raises(UserError, match=f"vocab.txt.*{message}"):
        WordsFrom(path).Encode("a")


def test_the_commonest_get_ids():
    words = Learned(tokenizers.VocabFileTokenizer.Params(vocab_size=5), ["b a c b", "c b"])
    assert words.Encode("b c a") == [3, 4, 0]
    characters = Learned(tokenizers.CharTokenizer.Params(vocab_size=260), ["aéé日"])
    assert [len(characters.Encode(c)) for c in "aé日"] == [1, 1, 3]
    assert Learned(LOSSY["known characters"], ["ba"]).Encode("abc") == [3, 4, 0]


def test_a_vocabulary_that_is_only_referred_to_is_learned_again(monkeypatch):
    params = Built("words")[0].params
    monkeypatch.setattr(assets, "_contents", {})
    with pytest.raises(UserError, match="a file of another run"):
        params.Instantiate().Encode("the")
    list(tokenizers.Propose("t", params, lambda: LINES))
    assert params.Instantiate().Encode("the") == [3]


def test_pieces_are_learned_alike_each_time_and_from_any_text(monkeypatch):
    params = LOSSLESS["pieces"]
    assert Learned(params).params.spm_model == Built("pieces")[0].params.spm_model
    assert len(Built("pieces")[0].Encode("the banana")) == 2
    monkeypatch.setattr(sentence_piece, "SAMPLE_CHARS", 2000)
    many = "".join(map(chr, range(0x4E00, 0x6000)))
    for lines in ([many], ["a"], [" "]):
        tokenizer = Learned(params, lines)
        assert tokenizer.vocab_size <= 330
        assert tokenizer.Decode(tokenizer.Encode(lines[0])) == lines[0]


@pytest.mark.parametrize("words", [("cat", "кот"), ("cat", "кот", "γάτα", "חתול")])
def test_pieces_are_learned_from_each_of_the_languages_that_take_turns(monkeypatch, words):
    monkeypatch.setattr(sentence_piece, "SAMPLE_CHARS", 2000)
    lines = [f"{word} {word}" for word in words] * 5000
    tokenizer = Learned(LOSSLESS["pieces"], lines)
    assert [len(tokenizer.Encode(word)) for word in words] == [1] * len(words)
    assert Learned(LOSSLESS["pieces"], lines).params.spm_model == tokenizer.params.spm_model


def test_the_sample_is_the_whole_of_a_small_text_and_spans_a_large_one(monkeypatch):
    lines = [f"{number:05d}" for number in range(100_000)]
    monkeypatch.setattr(sentence_piece, "SAMPLE_CHARS", 500_000)
    assert sentence_piece._Sample(iter(lines)) == lines
    monkeypatch.setattr(sentence_piece, "SAMPLE_CHARS", 50_000)
    sample = sentence_piece._Sample(iter(lines))
    assert len(sample) == 10_000
    assert sample == sorted(set(sample))
    # The first digit is the place in the text, and the last the place in a period of ten. Each
    # count has a mean of 1,000 and a standard deviation below 30.
    for place in (0, -1):
        counts = collections.Counter(line[place] for line in sample)
        assert all(850 < counts[digit] < 1150 for digit in "0123456789")


def test_a_given_unigram_model_is_run_by_its_library(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=28,
        hard_vocab_limit=False,
        unk_id=2,
        bos_id=-1,
        eos_id=0,
        minloglevel=2,
    )
    (path := tmp_path / "given.model").write_bytes(model.getvalue())
    tokenizer = tokenizers.SentencePieceTokenizer.Params(spm_model=path).Instantiate()
    expected = sentencepiece.SentencePieceProcessor(str(path)).encode(["the  mat", ""])
    assert not tokenizer.encodes_in_graph
    assert tf.function(tokenizer.Tokenize)(["the  mat", ""]).to_list() == expected
    assert (tokenizer.Decode(expected[0]), tokenizer.unk_id, tokenizer.eos_id) == ("the mat", 2, 0)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (tokenizers.CharTokenizer.Params(), "no vocabulary.*--data_dir"),
        (tokenizers.CharTokenizer.Params(vocab=assets.Put("a", b"[]")), "not a vocabulary"),
        (
            tokenizers.CharTokenizer.Params(
                vocab=assets.Put("a", b'{"format_version": 2, "characters": ""}')
            ),
            "Upgrade lingo",
        ),
        (
            tokenizers.CharTokenizer.Params(
                vocab=assets.Put(
                    "a", b'{"format_version": 1, "byte_fallback": false, "characters": "a"}'
                )
            ),
            "learned with byte_fallback:False",
        ),
        (tokenizers.SentencePieceTokenizer.Params(spm_model=assets.Put("a", b"x")), "not a Sent"),
        (tokenizers.ByteTokenizer.Params(target_eos_id=7), "target_eos_id is 7, but 2"),
    ],
)
def test_mistakes_are_explained(params, message):
    with pytest.raises(UserError, match=message):
        params.Instantiate().StringsToIds(["a"], 4)


def test_a_sequence_input_has_tokenizers():
    generator = base_input_generator.BaseSequenceInputGenerator.Params(
        target_max_length=5, source_max_length=4, tokenizer_dict={"raw": LOSSLESS["bytes"]}
    ).Instantiate()
    assert Listed(generator.StringsToIds(["Ab"]))[0] == [[1, 5, 6, 2, 2]]
    assert Listed(generator.StringsToIds(["Ab"], is_source=True, key="raw"))[0] == [[1, 68, 101, 2]]
    assert Listed([generator.IdsToStrings([[5, 6, 2]], [2])]) == [[b"ab"]]
    with pytest.raises(UserError, match="no tokenizer rwa"):
        generator.IdsToStrings([[5]], [1], key="rwa")
