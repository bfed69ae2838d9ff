"""From a user's files to pairs."""

import bz2
import gzip
import json
import lzma
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.errors import DataError
from lingo.tasks.mt.own_input import ParallelTextInput
from tests.tasks import catalogues
from tests.tasks.mt import made_up

EN, DE = 'a "dog"\nthe sun\n', "ein Hund\ndie ☀\n"
PAIRS = [('a "dog"', "ein Hund"), ("the sun", "die ☀")]
CSV = 'id,Source,Target\n1,"a ""dog""",ein Hund\n2,the sun,die ☀\n'
TSV = 'a "dog"\tein Hund\nthe sun\tdie ☀\n'
NESTED = [{"id": "7", "translation": {"de": de, "en": en}} for en, de in PAIRS]


def Rows(template):
    """A line for each pair, which has `{0}` for its source and `{1}` for its target."""
    return "".join(template.format(*pair) + "\n" for pair in PAIRS)


def Read(folder, files, source=None, target=None, location="."):
    location = catalogues.WriteFiles(folder, files) / location
    params = {"source_name": source, "target_name": target, "dev_share": 0}
    sets = catalogues.Sets(ParallelTextInput, location, **params)
    return {split: [(x.text, x.label) for x in found] for split, found in sets.items()}


@pytest.mark.parametrize(
    "files",
    [
        {"train.src": EN, "train.tgt": DE, "notes.md": "x", "._train.src": "x", ".DS_Store": "x"},
        {"source.txt": EN, "target.txt": DE, "README.md": "x", "LICENSE": "x"},
        {"train.de": DE, "train.en": EN},
        {"TRAIN.EN.TXT": EN, "TRAIN.DE.TXT": DE},
        {"train_en.txt": EN, "train_de.txt": DE},
        {"en.train": EN, "de.train": DE},
        {"my corpus.de-en.en.gz": gzip.compress(EN.encode()), "my corpus.de-en.de": DE},
        {"train.en.tok": EN, "train.de.tok": DE},
        {"Opus.de-en.en": EN, "Opus.de-en.de": DE, "Opus.de-en.xml": "x", "Opus.de-en.ids": "x"},
        {"train.py": "x", "train.csv": CSV},
        {"train/en.txt": EN, "train/de.txt": DE},
        {"train.src": EN.replace("\n", "\r\n"), "train.tgt": "\ufeff" + DE[:-1]},
        {"train.src": EN, "train.tgt": DE + " \n\n"},
        {"en/train.txt": EN, "de/train.txt": DE},
        {"data/1.en": EN[:8], "data/1.de": DE[:9], "data/2.en": EN[8:], "data/2.de": DE[9:]},
        {"train.src": EN.replace("\n", "\n\n"), "train.tgt": DE.replace("\n", "\n\n")},
        {"train.csv": CSV},
        {"anything.csv": CSV.replace("Source", "src").replace("Target", "translation")},
        {"train.tsv": "source\ttarget\n" + TSV},
        {"train.tsv": TSV},
        {"from a spreadsheet.tsv": TSV.replace('a "dog"', '"a ""dog"""').replace("\n", "\t\n")},
        {"deu.txt": TSV.replace("\n", "\tCC-BY\n"), "_about.txt": "x"},
        {"my_pairs.txt": TSV},
        {"nested.jsonl": "\n".join(map(json.dumps, NESTED))},
        {"lines.json": "\n".join(map(json.dumps, NESTED)), "dataset_info.json": '{"a": 1}'},
        {"array.json.gz": gzip.compress(json.dumps(NESTED, indent=2).encode())},
        {"more.json": json.dumps([{"url": "u", **row} for row in NESTED])},
        {"flat.json": json.dumps([{"source": en, "target": de} for en, de in PAIRS])},
        {"languages.csv": CSV.replace("Source,Target", "English,German")},
        {"languages.tsv": "de\ten\n" + Rows("{1}\t{0}")},
        {"anki.txt": Rows("{0}\t{1}\tCC-BY 2.0 (France) Attribution: tatoeba.org #28 (CM)")},
        {"tatoeba.tsv": "\ufeff" + Rows("1276\t{0}\t77\t{1}")},
        {"challenge.txt": Rows("fra\tcmn_Hans\t{0}\t{1}")},
        {"WikiMatrix.de-en.tsv": Rows("1.2417\t{0}\t{1}")},
        {
            "wmt-src.en.sgm": '<srcset a="b">\n<doc>\n' + Rows('<seg id="1">{0}</seg>') + "</doc>",
            "wmt-ref.de.sgm": '<refset a="b">\n<doc>\n' + Rows('<seg id="1">{1}</seg>') + "</doc>",
        },
        {"a.en.bz2": bz2.compress(EN.encode()), "a.de.xz": lzma.compress(DE.encode())},
        {"jparacrawl.txt": Rows("a.com\t0.71\t{0}\t{1}")},
        {"jparacrawl3.txt": Rows("a.com\ta.jp\t0.71\t{0}\t{1}")},
        {"paracrawl.tsv": Rows("http://a.com/en\thttps://a.com/de\t{0}\t{1}\t0.8")},
        {"news-commentary.tsv": TSV + "\t\nalone\t\n\tallein\n"},
        {"train.tags.en": "<url>a</url>\n" + EN, "train.tags.de": "<url>b</url>\n" + DE},
    ],
    ids=lambda files: next(iter(files)),
)
def test_forms_that_give_the_same_pairs(tmp_path, files):
    assert Read(tmp_path, files) == {"train": PAIRS}


def test_held_out_sets_follow_the_training_set(tmp_path):
    files = {"train.fr": EN, "train.src": DE, "valid.fr": "chat", "valid.src": "Katze"}
    files["test_2016.csv"] = CSV
    turned = [pair[::-1] for pair in PAIRS]
    assert Read(tmp_path, files) == {"train": turned, "dev": [("Katze", "chat")], "test": PAIRS}


@pytest.mark.parametrize(("source", "target"), [("de", None), (None, "EN"), ("de", "en")])
def test_names_choose_the_direction_of_files(tmp_path, source, target):
    found = Read(tmp_path, {"train.en": EN, "train.de": DE}, source, target)
    assert found["train"] == [pair[::-1] for pair in PAIRS]


def test_names_choose_the_columns_of_a_table_that_is_named_itself(tmp_path):
    found = Read(tmp_path, {"a.tsv": "English\tGerman\n" + TSV}, "german", "english", "a.tsv")
    assert found["train"] == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(("source", "target"), [("de", None), (None, "en"), ("de", "en")])
def test_names_choose_the_direction_of_nested_translations(tmp_path, source, target):
    found = Read(tmp_path, {"a.json": json.dumps(NESTED)}, source, target)
    assert found["train"] == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("name", ["a.tsv", "a.src"])
def test_accents_are_composed_except_in_older_runs(tmp_path, name):
    source, target = (unicodedata.normalize("NFD", text) for text in ("café", "한국"))
    files = {name: f"{source}\t{target}"} if name == "a.tsv" else {name: source, "a.tgt": target}
    assert Read(tmp_path, files) == {"train": [("caf\u00e9", "\ud55c\uad6d")]}
    [pair] = catalogues.Sets(ParallelTextInput, tmp_path, normalize_text=False)["train"]
    assert (pair.text, pair.label) == (source, target)


def test_iwslts_held_out_sets_are_read(tmp_path):
    def Xml(side):
        segments = Rows(f'<seg id="1"> {{{side}}} </seg>')
        return f'<?xml version="1.0"?>\n<mteval>\n<refset a="b">\n{segments}</refset>\n</mteval>'

    files = {"train.tags.de-en.en": "a", "train.tags.de-en.de": "b"}
    files |= {
        "IWSLT17.TED.tst2010.de-en.en.xml": Xml(0),
        "IWSLT17.TED.tst2010.de-en.de.xml": Xml(1),
    }
    assert Read(tmp_path, files) == {"train": [("a", "b")], "test": PAIRS}
    assert "test" not in catalogues.Sets(ParallelTextInput, tmp_path, strip_markup=False)


def test_markup_can_be_kept(tmp_path):
    catalogues.WriteFiles(tmp_path, {"a.src": "<url>a</url>", "a.tgt": "<url>b</url>"})
    [pair] = catalogues.Sets(ParallelTextInput, tmp_path, strip_markup=False)["train"]
    assert pair.label == "<url>b</url>"


def test_a_pair_with_a_blank_side_is_left_out_by_line(tmp_path):
    found = Read(tmp_path, {"train.src": "a\nb\nc\n", "train.tgt": "A\n\nC\n"})
    assert found["train"] == [("a", "A"), ("c", "C")]
    assert "train.src, line 2 has no partner" in catalogues.Notes(ParallelTextInput, tmp_path)


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"train.src": EN + "x\n", "train.tgt": DE}, r"src has 3 .*tgt has 2, and .*src, line 3"),
        ({"train.src": "a\n\nb\nc\n", "train.tgt": "A\nB\n\nC\n"}, r"train.tgt, line 2 has no"),
        ({"a.src": "one\n\nthree\nfour\n", "a.tgt": "eins\nzwei\ndrei\n\n"}, "Either line n"),
        ({"a.src": "one\n\nthree\nfour", "a.tgt": "eins\nzwei\ndrei\n"}, "Either line n"),
        ({"a.tsv": "one\teins\ttrain\ntwo\tzwei\ttest\n"}, "no column is named source"),
        ({"a.tsv": "eng\tdeu\tfra\tspa\na\tb\tc\td\n"}, "no column is named source"),
        ({"a.tsv": "a.com\t0.7\t0.2\tx\ty\tz\n"}, "no column is named source"),
        ({"a.tsv": "1276\tLet's go.\tLos!\n"}, "no column is named source"),
        ({"a.jsonl": f"# Pairs\n{json.dumps(NESTED[0])}"}, "a.jsonl, line 1: not JSON"),
        ({"a.json": f"```\n{json.dumps(NESTED, indent=2)}"}, "a.json, line 1: not JSON"),
        ({"a.json": json.dumps([{"translation": {"en": "a"}}, *NESTED])}, "line 1: .* named de"),
        ({"a.json": "[]"}, "a.json has no rows"),
        ({"a.jsonl": '{"translation": {"de": "a", "fr": "b"}}'}, "(?s)'de', 'fr'.*source_name"),
        ({"train.src": EN, "train.tgt": DE, "train.csv": CSV}, "train.csv could each be"),
        ({"train.src": EN, "train.tgt": "\n \n"}, r"train.tgt is empty"),
        ({"train.src": EN, "train.tgt": "a\ngroß\n".encode("latin-1")}, r"train.tgt, line 2"),
        ({"train.src": EN}, "train.src has no partner"),
        ({"train.fr": EN, "train.de": DE}, "input.source_name=de;input.target_name=fr"),
        ({"train.en": EN, "train.de": DE, "train.fr": DE}, "not clear what to translate"),
        (
            {"train.en": EN, "train.de": DE, "val.en": EN},
            "val.en, but each file for en needs one for de",
        ),
        ({"a.en": EN, "b.en": EN, "a.de": DE}, r"a.en and .*b.en could each be"),
        ({"test.csv": CSV}, "has no pairs to train on"),
        ({}, "has no pairs to train on"),
        ({"train.csv": ""}, "train.csv is empty"),
        ({"train.csv": "source,target\n"}, "header but no rows"),
        ({"train.csv": "fr,de\na,b\n"}, r"(?s)no column is named source.*input.source_name"),
        ({"train.csv": CSV + "3,x,\n"}, "line 4: it has no target"),
        ({"train.tsv": TSV + "x\n"}, "line 3: it needs source, a tab"),
        ({"train.tsv": TSV + "x\ty\tz\n"}, "line 3: it has more tabs"),
    ],
)
def test_faults_are_named(tmp_path, files, fault):
    with pytest.raises(DataError, match=fault):
        Read(tmp_path, files)


@settings(max_examples=40)
@given(*[st.lists(st.booleans(), min_size=1, max_size=6)] * 2, st.booleans())
def test_missing_sentences_never_make_the_lines_slip(tmp_path_factory, sources, targets, trimmed):
    files = {}
    for side, has_text in (("src", sources), ("tgt", targets)):
        text = "".join(f"{n}\n" if present else "\n" for n, present in enumerate(has_text))
        files[f"train.{side}"] = text.rstrip() if trimmed else text
    both = [
        (str(n), str(n)) for n, pair in enumerate(zip(sources, targets, strict=False)) if all(pair)
    ]
    try:
        assert Read(tmp_path_factory.mktemp("gaps"), files) == {"train": both}
    except DataError:
        assert sources != targets or not both


def test_a_drawn_dev_set_shares_no_source_with_training(tmp_path):
    made_up.WriteTable(tmp_path)

    def Sources(split, **settings):
        found = catalogues.Sets(ParallelTextInput, tmp_path, **{"dev_share": 0.2} | settings)
        return split in found and [pair.text for pair in found[split]]

    train, dev = Sources("train"), Sources("dev")
    assert sorted(train + dev) == sorted(source for source, _ in made_up.Pairs(300))
    assert not set(train) & set(dev)
    assert len(set(dev)) / len({*train, *dev}) == pytest.approx(0.2, abs=0.1)  # Three deviations.
    assert Sources("dev", split_seed=1) != dev
    assert Sources("dev", dev_share=1e-9)
    assert not Sources("dev", dev_share=0) and not Sources("test")
