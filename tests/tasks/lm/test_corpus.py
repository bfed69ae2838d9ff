"""Finding, splitting and windowing running text."""

import bz2
import gzip
import hashlib
import itertools
import json
import lzma
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core import tokenizers
from lingo.core.data.catalogue import HoldOut, indexed_input
from lingo.errors import UserError
from lingo.tasks.lm import corpus, corpus_input, recipes
from lingo.tasks.lm.corpus_input import CorpusInput
from tests.tasks import catalogues
from tests.tasks.catalogues import WriteFiles as Folder

TEXT = "To be, or not to be:\n\nthat is the question é\n"
LINES = [
    f"This is line {n:03}, which is long enough to be a passage of its own, é.\n" for n in range(20)
]
BOOK = "".join(LINES)


def Texts(folder, fraction=0.1, **params):
    """The text of each file of each set."""
    sets = catalogues.Sets(CorpusInput, folder, dev_fraction=fraction, **params)
    return {
        split: [
            "".join(x.text for x in file) for _, file in itertools.groupby(own, lambda x: x.name)
        ]
        for split, own in sets.items()
    }


def Input(folder, **settings):
    defaults = {"tokenizer": tokenizers.ByteTokenizer.Params(), "length": 8, "batch_size": 2}
    return CorpusInput.Params(data_dir=folder, **defaults | settings).Instantiate()


def Batches(generator, position=0, once=False, count=-1):
    return list(generator.Stream(position, once).take(count).as_numpy_iterator())


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": BOOK},
        {"A B.TXT": BOOK.replace("\n", "\r\n").encode("utf-8-sig"), ".DS_Store": b"\0"},
        {"notes/a": f"\n{BOOK}\n\n", "cover.png": b"\x89PNG\r\n\x1a\n\0\0"},
        {"a.txt.gz": gzip.compress(BOOK[:-1].encode()), "README.md": "About", "empty.txt": ""},
        {"a.txt": BOOK, "a.txt.gz": gzip.compress(BOOK.encode())},
        {"a.txt.xz": lzma.compress(BOOK.encode())},
        {"wiki_00.bz2": bz2.compress(BOOK.encode())},
        {"a.txt": BOOK, "a.txt.bz2": bz2.compress(BOOK.encode()), "a.txt.zst": b"x"},
        {"a.txt": unicodedata.normalize("NFD", BOOK)},
        {"a.jsonl": json.dumps({"text": unicodedata.normalize("NFD", BOOK).replace("\n", "\r\n")})},
    ],
)
def test_the_last_tenth_is_dev_however_the_file_was_saved(tmp_path, files):
    assert Texts(Folder(tmp_path, files)) == {
        "train": ["".join(LINES[:18])],
        "dev": ["".join(LINES[18:])],
    }


DOCUMENTS = ['She said "é".\n\nA second paragraph.', "", "日本"]
OBJECTS = [{"id": 1, "text": text, "meta": {"url": "x"}} for text in DOCUMENTS]
JSON_LINES = "\n".join(map(json.dumps, OBJECTS))


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": JSON_LINES, "dataset_info.json": '{"features": {}}'},
        {"a.jsonl.gz": gzip.compress(JSON_LINES.encode("utf-8-sig"))},
        {"c4-train.00000-of-01024.json.gz": gzip.compress(JSON_LINES.encode())},
        {"AA/wiki_00": JSON_LINES},
        {"a.jsonl.xz": lzma.compress(JSON_LINES.encode())},
        {"stories.txt": "\n<|endoftext|>\n".join(DOCUMENTS)},
        {"joined.txt": "<|endoftext|>".join(DOCUMENTS)},
        {"ended.txt": "".join(f"{x} <|endoftext|>\n" for x in DOCUMENTS if x.strip())},
        {"AB/wiki_00": "".join(f'<doc id="1" title="a">\n{x}\n</doc>\n' for x in DOCUMENTS)},
        {"a.json": json.dumps(OBJECTS)},
        {"indented.json": json.dumps(OBJECTS, indent=2)},
        {f"{n}.json": json.dumps(x, indent=2) for n, x in enumerate(OBJECTS)},
        {"a.csv": 'id,Text\n1,"She said ""é"".\n\nA second paragraph."\n2,\n3,日本'},
        {"a.tsv": 'text\tid\n"She said ""é"".\n\nA second paragraph."\t1\n日本\t3'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_each_row_is_a_document(tmp_path, files):
    assert Texts(Folder(tmp_path, files), 0) == {"train": [DOCUMENTS[0] + "\n", "日本\n"]}


def test_documents_are_parted_by_the_end_of_text(tmp_path):
    generator = Input(Folder(tmp_path, {"a.jsonl": JSON_LINES}), dev_fraction=0, length=64)
    [(_, batch)] = Batches(generator, once=True)
    spelt = [[byte + 3 for byte in f"{text}\n".encode()] for text in DOCUMENTS]
    assert batch["labels"][batch["weights"] > 0].tolist() == [*spelt[0], 2, *spelt[2]]


def test_an_end_of_text_is_found_wherever_the_pieces_are_cut():
    first, second = "a" * 70, "b" * 70
    text = f"{first}<|endoftext|> {second}\n<|endoftext|>\n"
    for cut in range(len(text)):
        found = "".join(corpus._WithEndsOnOwnLines([text[:cut], text[cut:]]))
        assert found == f"{first}\n<|endoftext|>\n{second}\n<|endoftext|>\n"


def test_a_document_in_json_keeps_its_indentation(tmp_path):
    Folder(tmp_path, {"a.jsonl": '{"text": "\\n  a\\n  b \\n"}\n{"text": " "}'})
    assert Texts(tmp_path, 0) == {"train": ["  a\n  b \n"]}


def test_an_older_run_keeps_separators_and_passes_over_xz(tmp_path):
    Folder(tmp_path, {"a.txt": "a\n<|endoftext|>\nb\n", "b.xz": lzma.compress(b"c")})
    older = {"document_separator": None, "reads_bzip2_and_xz": False}
    assert Texts(tmp_path, 0, **older) == {"train": ["a\n<|endoftext|>\nb\n"]}


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("b.jsonl.zst", b"\x28\xb5\x2f\xfd", "b.jsonl.zst is compressed with Zstandard"),
        ("b.txt.xz", lzma.compress(BOOK.encode())[:-30], "truncated xz file"),
        ("b.txt.bz2", bz2.compress(BOOK.encode())[:-30], "truncated bzip2 file"),
    ],
    ids=["zst", "xz", "bz2"],
)
def test_compressed_text_that_cannot_be_read_is_refused(tmp_path, name, content, fault):
    with pytest.raises(UserError, match=fault):
        Texts(Folder(tmp_path, {"a.txt": BOOK, name: content}))


def test_a_prompt_in_json_keeps_its_spaces(tmp_path):
    p = recipes.SmallTransformer(100).Set(input=Input(Folder(tmp_path, {"a.txt": BOOK})).params)
    Folder(tmp_path, {"p.jsonl": '{"prompt": " I am\\n"}'})
    [(_, (prompt, _))] = p.Instantiate().CreatePredictHandler().Read(tmp_path / "p.jsonl")
    assert prompt == " I am\n"


def test_columns_choose_the_text_and_its_set(tmp_path):
    table = "body,split\none,train\ntwo,test\n"
    Folder(tmp_path, {"a.csv": table})
    assert Texts(tmp_path, 0, text_column="body") == {"train": ["one\n"], "test": ["two\n"]}
    assert Texts(tmp_path, 0, text_column=None) == {"train": [table]}


def test_commas_are_text_in_a_tsv_file_of_one_column(tmp_path):
    assert Texts(Folder(tmp_path, {"a.tsv": "text\nYes, I do"}), 0) == {"train": ["Yes, I do\n"]}


def test_an_older_run_keeps_its_accents_apart(tmp_path):
    Folder(tmp_path, {"a.txt": "e\u0301\n"})
    assert Texts(tmp_path, 0, normalize_text=False) == {"train": ["e\u0301\n"]}


def test_names_make_sets(tmp_path):
    files = {"train/a.txt": TEXT, "wiki.valid.tokens": "b\n", "Test.txt": "c\n", "all.txt": "d"}
    assert Texts(Folder(tmp_path, files)) == {"train": [TEXT], "dev": ["b\n"], "test": ["c\n"]}
    assert f"Passing over 1 other file(s), as {tmp_path}/all.txt" in Input(tmp_path).Summary()


def test_one_such_name_alone_makes_no_set(tmp_path):
    folder = Folder(tmp_path, {"the_train.txt": TEXT, "z.txt": "z\n"})
    assert Texts(folder, 0) == {"train": [TEXT, "z\n"]}


@settings(max_examples=25)
@given(st.lists(st.text("ab \né", min_size=1), max_size=3), st.floats(0.01, 0.99))
def test_the_sets_share_out_the_text(tmp_path_factory, texts, fraction):
    texts = [BOOK, *(f"{n}{text}x\n" for n, text in enumerate(texts))]
    folder = Folder(tmp_path_factory.mktemp("c"), {f"{i}.txt": t for i, t in enumerate(texts)})
    sets = Texts(folder, fraction)
    assert all(sets["train"] + sets["dev"])
    assert "".join(sets["train"] + sets["dev"]) == "".join(texts)


def test_dev_gets_no_more_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "HOLD_OUT", HoldOut(most=100, beside_test=True, from_end=True))
    assert Texts(Folder(tmp_path, {"a.txt": BOOK}), 0.5)["dev"] == LINES[-1:]


@given(st.lists(st.sampled_from(["a", "word ", ". ", "\n", "b" * 700, "c d " * 200])), st.data())
def test_passages_are_the_text_however_it_arrives(parts, data):
    text = "".join(parts) + "\n"
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=5)) | {0, len(text)})
    pieces = [text[start:stop] for start, stop in itertools.pairwise(cuts)]

    def Passages(pieces):
        return [text for text, _ in corpus._Passages((x, False) for x in corpus._Lines(pieces))]

    passages = Passages(pieces)
    assert "".join(passages) == text and max(map(len, passages)) < 1100
    assert passages == Passages([text])


def test_short_lines_that_the_test_set_has_too_are_left_out(tmp_path):
    lines = [f"Verse {n}\n" for n in range(1000)]
    files = {"train.txt": "".join(lines), "test.txt": "".join(lines[403:607])}
    [trained] = Texts(Folder(tmp_path, files), 0)["train"]
    assert not set(trained.splitlines(True)) & set(lines[440:570])
    assert set(trained.splitlines(True)) >= {*lines[:403], *lines[607:]}


def test_a_long_text_is_tokenised_in_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_input, "_CHUNK_CHARS", 100)
    generator = Input(Folder(tmp_path, {"a.txt": BOOK}), dev_fraction=0)
    assert list(corpus_input._Chunks(generator.examples))[:2] == [
        LINES[0] + LINES[1],
        LINES[2] + LINES[3],
    ]
    assert generator.num_tokens == len(BOOK.encode())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no passages to train on.*text files"),
        ({"a.txt": " \n\n"}, "a.txt is empty"),
        ({"a.txt": "abc"}, "a.txt has only 4 characters.*at least 10"),
        ({"a.txt": TEXT.encode("latin-1")}, "a.txt, line 3: not UTF-8"),
        ({"a.py": TEXT.encode("latin-1"), "b.txt": TEXT}, "a.py, line 3: not UTF-8"),
        ({"a": TEXT.encode("utf-16"), "b.txt": TEXT}, "a, line 1: .*--encoding=utf-16"),
        ({"a.txt": TEXT, "book.pdf": b"%PDF-" + bytes(99)}, "Most of the data.*book.pdf"),
        ({"a.txt": TEXT, "b.txt": "version https://git-lfs\nsize 9\n"}, "b.txt is a Git LFS"),
        ({"a.jsonl": '{"messages": [{"role": "user"}]}'}, "a.jsonl .*only 'messages'"),
        ({"a.json": '[{"prompt": "a", "completion": "b"}]'}, "only 'prompt', 'completion'"),
        ({"a.jsonl": '{"text": ["a", "b"]}'}, "line 1: text must be text or a number"),
        ({"a.csv": "title,body\na,b"}, "only 'title', 'body'.*input.text_column"),
        ({"a.json": '["Some text.", "Some more."]'}, "a.json, line 1: it is not a JSON object"),
        ({"a.jsonl": "{'text': 'As Python prints it.'}"}, "a.jsonl, line 1: not JSON at column 2"),
        ({"a.jsonl": '{"text": "Hello, world"}\n{"text": "Hel'}, "a.jsonl, line 2: not JSON"),
        ({"train.txt": TEXT, "dev.txt": ""}, "dev.txt is empty"),
    ],
)
def test_a_bad_corpus_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        Input(Folder(tmp_path, files)).Summary()


@pytest.mark.parametrize("in_memory", [1000, 0])
def test_evaluation_scores_each_token_once(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(indexed_input, "MAX_VALUES_IN_GRAPH", in_memory)
    generator = Input(Folder(tmp_path, {"a.txt": TEXT, "b.txt": "b\n"}), dev_fraction=0)
    batches = [batch for _, batch in Batches(generator, once=True)]
    ids, labels = (
        np.concatenate([b[key][b["weights"] > 0] for b in batches]).tolist()
        for key in ("ids", "labels")
    )
    assert labels == [byte + 3 for byte in TEXT.encode()] + [2, ord("b") + 3, ord("\n") + 3]
    assert ids == [ord("\n") + 3, *labels[:-1]]


def test_training_covers_each_epoch_at_new_cuts_and_resumes_anywhere(tmp_path):
    generator = Input(Folder(tmp_path, {"a.txt": "".join(map(chr, range(65, 96)))}), dev_fraction=0)
    batches = Batches(generator, count=5)
    first, second = (np.concatenate([b["labels"] for _, b in batches[i : i + 2]]) for i in (0, 2))
    assert len(set(first.flat)) == 32
    assert set(first[:, 0]).isdisjoint(second[:, 0])
    np.testing.assert_equal(Batches(generator, int(batches[2][0]), count=2), batches[3:])


def test_a_text_shorter_than_a_window_wraps_round(tmp_path):
    generator = Input(Folder(tmp_path, {"a.txt": "abcdefghi"}), length=20)
    text = generator.tokenizer.Decode(Batches(generator, count=1)[0][1]["labels"][0])
    assert text == "abcdefghi\n\nabcdefghi"


def test_published_corpora_have_their_published_sizes_and_sums(shared):
    plays = Texts(shared / "data/lm/tinyshakespeare")
    # The usual split has 1,003,854 and 111,540 characters. This one ends with a passage.
    assert len(plays["train"][0]) + len(plays["dev"][0]) == 1115394
    assert len(plays["dev"][0]) == pytest.approx(111540, abs=1100)
    folder = shared / "data/lm/wikitext-2"
    p = corpus_input.WikiText2Input.Params(data_dir=folder, split="dev")
    [(_, p.tokenizer.token_vocab_filepath)] = tokenizers.Propose("", p.tokenizer, lambda: ["a"])
    assert p.Instantiate().num_tokens == 217646
    for name, (_, checksum) in corpus_input.WikiText2Input._FILES.items():
        content = gzip.decompress((folder / f"{name}.gz").read_bytes())
        assert hashlib.sha256(content).hexdigest() == checksum


def test_download_fetches_only_what_is_not_there_packed(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(corpus_input.download, "Download", lambda *args: calls.append(args[:2]))
    Folder(tmp_path, {"wiki.train.tokens.gz": "", "wiki.test.tokens.gz": ""})
    p = corpus_input.WikiText2Input.Params(data_dir=tmp_path, download_url="mirror/")
    p.Instantiate().Download()
    assert calls == [("mirror/valid.txt", tmp_path / "wiki.valid.tokens")]


@pytest.mark.parametrize("has_dev", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_a_templates_lines_are_no_copies(tmp_path, has_dev, suffix):
    rule = "Write the words above in capitals, and then say something about them."
    records = [
        f"INPUT {n}\n{rule}\nANSWER {n}{' and so on' * 8}\n{rule.upper()}\n" for n in range(100)
    ]
    rows = records if suffix == "txt" else [json.dumps({"text": x}) + "\n" for x in records]
    parts = {"train": rows[:90], "dev": rows[90:]} if has_dev else {"all": rows}
    for name, own in parts.items():
        (tmp_path / f"{name}.{suffix}").write_text("".join(own))
    catalogue = Input(tmp_path).catalogue
    train, dev = ("".join(x.text for x in catalogue.Set(split)) for split in ("train", "dev"))
    assert train + dev == "".join(records)
    assert dev.count("INPUT") == dev.count("ANSWER") in (9, 10)


def test_the_long_names_of_one_corpus_are_no_titles(tmp_path):
    files = {f"my_short_stories_train_{n}.txt": str(n) + BOOK for n in range(3)}
    folder = Folder(tmp_path / "stories", files | {"my_short_stories_valid.txt": TEXT})
    assert "".join(x.text for x in Input(folder).catalogue.Set("dev")) == TEXT


@pytest.mark.parametrize("name", ["The Test of Time.txt", "development.md"])
def test_a_title_is_not_taken_for_the_name_of_a_set(tmp_path, name):
    books = {f"{title}.txt": title + BOOK for title in ("Emma", "Dracula")}
    with pytest.raises(UserError, match=f"{name} could be the"):
        Texts(Folder(tmp_path / "trains", books | {"Night Train.txt": BOOK, name: TEXT}))
    with pytest.raises(UserError, match=f"{name} could be the .* set, or a document"):
        Texts(Folder(tmp_path / "titles", books | {name: TEXT}))
    with pytest.raises(UserError, match=f"{name} could be the"):
        Texts(Folder(tmp_path / "all/train", books | {name: TEXT}).parent)
    for plain in (
        "test.txt",
        "test_set.txt",
        "wiki.test.tokens",
        f"test/{name}".replace("development", "notes"),
    ):
        assert Texts(Folder(tmp_path / str(len(plain)), books | {plain: TEXT}))["test"] == [TEXT]
