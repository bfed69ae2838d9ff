"""What a run learns of its sentences, and how new sources are brought into that range."""

import gzip
import io

import numpy as np
import pytest
import sentencepiece
import tensorflow as tf

from lingo import model_registry
from lingo.core import assets, cluster_factory, tokenizers
from lingo.core.nested_map import NestedMap
from lingo.core.params.settings import Setting
from lingo.core.serving.prediction import Prediction
from lingo.errors import DataError, UserError
from lingo.runs import experiment
from lingo.tasks.mt import sentences
from lingo.tasks.mt.handler import Results, SentenceHandler
from lingo.tasks.mt.layouts import Languages
from lingo.tasks.mt.multi30k_input import Multi30kInput
from lingo.tasks.mt.own_input import ParallelTextInput
from tests.tasks.mt.test_model import Tiny

OWN = "mt.own.Transformer"
BYTES = tokenizers.ByteTokenizer.Params()


def Texts(tensor):
    return tf.nest.map_structure(bytes.decode, tf.RaggedTensor.to_list(tensor))


def Table(folder, pairs):
    (folder / "a.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in pairs), "utf-8")
    return str(folder)


def Proposed(folder, pairs, **given):
    """The params that the recipe derives from some pairs, with a token for each byte."""
    p = model_registry.GetParams(OWN, "Train")
    p.input.Set(data_dir=Table(folder, pairs), dev_share=0, tokenizer=BYTES.Copy(), **given)
    experiment.Derive(
        model_registry.GetClass(OWN)(),
        p,
        [Setting(f"input.{k}", repr(v), "") for k, v in given.items()],
        {},
    )
    return p


@pytest.mark.parametrize(
    "parts",
    [
        ["A dog runs.", " Does it?", '\n"Yes!"', " It does"],
        ["a dog runs .", " it says &quot; well ... no . &quot;"],
        ["Dr. J. K. Lee paid 3.50, e.g. on 3. Mai, etc. and left.", " Café.", " Go ! ..."],
        ['"Stop!" he said.'],
        ["A heading", "\n\nits first line\ngoes on.", "\n \nThe end"],
        ["A heading", "\r\n\r\nfrom Windows"],
        ["See Fig. 3 and No. 5 of Gen. Lee.", " He said no.", " Go."],
        ["他说：“好。”", "我们走吧！", "好"],  # noqa: RUF001
        ["वह आया।", " वह गया।"],
        [""],
    ],
)
def test_text_is_split_into_its_sentences(parts):
    assert Texts(sentences.Split(tf.constant(["".join(parts)]))) == [[x.strip() for x in parts]]


def test_predict_reads_only_the_sentences_of_a_file(tmp_path):
    handler = SentenceHandler(Languages())
    (path := tmp_path / "a.sgm").write_text('<srcset>\n<seg id="1">a &amp; b</seg>\n</srcset>')
    assert list(handler.Read(path)) == [(f"{path}:2", "a & b")]
    (path := tmp_path / "deu.txt").write_text("Go.\tGeh.\n")
    with pytest.raises(DataError, match="several columns, but no header"):
        handler.Read(path)


def test_translations_are_joined_as_their_script_is_spaced():
    parts = tf.constant(["Eins.", "Zwei.", "好。", "走吧。", "x"])
    joined = sentences.Join(parts, tf.constant([0, 0, 1, 1, 2]), 3)
    assert [x.decode() for x in joined.numpy()] == ["Eins. Zwei.", "好。走吧。", "x"]


def test_the_run_stores_its_range_and_has_room_for_its_longest_translation(tmp_path):
    p = Proposed(tmp_path, [("wx rd", "w " * 21 + "w"), ("a. b.", "c"), ("longest", "d")])
    assert p.input.characters == " .abdeglnorstwx"
    assert (p.input.longest_source, p.input.most_sentences) == (7, 2)
    assert 44 <= 5 * p.task.max_length_ratio + p.task.max_length_extra < 2 * 44


def test_rare_paragraphs_are_trained_on_as_prediction_reads_them(tmp_path):
    paragraph, unaligned = "A dog runs. It is fast.", "Go. Stop."
    pairs = [(f"S{n}", "T") for n in range(300)] + [(paragraph, "Eins. Zwei."), (unaligned, "Nu.")]
    p = Proposed(tmp_path, pairs).input

    def Trained(p):
        found, generator = set(), p.Instantiate()
        for _, batch in generator.Stream(0, False).take(3).as_numpy_iterator():
            for row, segment in np.ndindex(len(batch["src"]["ids"]), 20):
                sides = (batch["src"], "ids"), (batch["tgt"], "labels")
                ids = [x[key][row][x["segment_ids"][row] == segment + 1][:-1] for x, key in sides]
                found.add(tuple(map(generator.tokenizer.Decode, ids)))
        return {pair for pair in found if "." in pair[0]}

    (predicted,) = Texts(p.Instantiate().Sentences(tf.constant([paragraph]), checked=True))
    assert predicted == ["A dog runs.", "It is fast."] and p.longest_source == 11
    assert Trained(p) == set(zip(predicted, ["Eins.", "Zwei."], strict=True))
    assert "Left out 1 more, as " in p.Instantiate().Summary()
    assert Trained(p.Copy().Set(split_pairs=False)) == set(pairs[-2:])
    (tmp_path / "test.tsv").write_text("It is fast.\tZwei.\n")
    (tmp_path / "a.tsv").rename(tmp_path / "train.tsv")
    assert Trained(p) == {("A dog runs.", "Eins.")}


@pytest.mark.parametrize(
    ("translation", "wrong", "words"),
    [
        ("Ein Mann in Rom, {}.", "EIN MANN lacht!", ["ein", "mann", "rom"]),
        ("男人 in {}", "男人", ["男", "人"]),
    ],
)
def test_a_source_in_the_targets_language_is_refused(tmp_path, translation, wrong, words):
    pairs = [(f"A man in Rome, {n}.", translation.format(n)) for n in range(6)]
    p = Proposed(tmp_path, pairs, characters=None).input
    assert (p.source_words, p.target_words) == (["a", "man", "rome"], words)
    generator = p.Instantiate()
    for source in ("A man in Rome.", "Mann", "Mann ein b c d e f", "A man: Ein Mann in Rom", ""):
        assert Texts(generator.Sentences(tf.constant([source]), checked=True)) == [[source]]
    with pytest.raises(UserError, match="language that this model translates"):
        generator.Sentences(tf.constant(["A man.", wrong]), checked=True)
    assert Texts(generator.Sentences(tf.constant([wrong]), checked=False)) == [[wrong]]


def test_no_word_marks_the_target_if_both_sides_have_one_language(tmp_path):
    pairs = [(f"the big dog {n}", f"The big dog, {n}.") for n in range(9)]
    assert Proposed(tmp_path, pairs).input.target_words == []


def test_an_older_run_keeps_its_limits(tmp_path):
    older = {"longest_source": 0, "max_share_lost": 1.0}
    p = Proposed(tmp_path, [("a", "w" * 50), ("b", "w" * 300)], **older)
    assert (p.task.max_length_extra, p.input.max_length) == (10, 256)


def test_the_longest_sentence_grows_unless_few_pairs_need_it(tmp_path):
    short, long = [(f"a{n}", "b") for n in range(200)], [("c" * 300, "d" * 400)]
    assert Proposed(tmp_path, short + long).input.max_length == 256
    p = Proposed(tmp_path, short + long * 3)
    assert (p.input.max_length, p.task.decode.max_steps) == (512, 512)
    assert Proposed(tmp_path, short + long * 3, max_length=100).input.max_length == 100
    with pytest.raises(UserError, match="have more than 1,024 tokens"):
        Proposed(tmp_path, [("a", "b"), ("c", "d" * 2000)])


def test_a_tokenizer_that_cannot_write_the_translations_is_refused(tmp_path):
    pairs, model = [("yes, go", "好\uff0c走"), ("go", "走")], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text for pair in pairs for text in pair),
        model_writer=model,
        model_type="char",
        minloglevel=2,
    )
    p = ParallelTextInput.Params(data_dir=Table(tmp_path, pairs), dev_share=0)
    p.tokenizer.spm_model = assets.Put("nfkc.model", model.getvalue())
    with pytest.raises(UserError, match=r"cannot write 50% .*line 1: .* becomes '好,走'"):
        p.Instantiate().CheckTranslationsCanBeWritten()
    p.Set(max_share_lost=0.5).Instantiate().CheckTranslationsCanBeWritten()


def test_sources_are_brought_into_range_or_refused():
    p = ParallelTextInput.Params(characters=" .ab\u00e9", longest_source=8, most_sentences=2)
    generator = p.Instantiate()
    sources = tf.constant(["a. b.", "a. b. a.", "aaaa. bbbb.", " \u00a0", "\ufeffE\u0301\r\n"])
    expected = [["a. b."], ["a.", "b.", "a."], ["aaaa.", "bbbb."], [""], ["\u00e9"]]
    assert Texts(generator.Sentences(sources, checked=True)) == expected
    for source, fault in ("a" * 13, "over 12 characters"), ("a 狗", "has .狗., which"):
        with pytest.raises(UserError, match=fault):
            generator.Sentences(tf.constant([source]), checked=True)
        assert Texts(generator.Sentences(tf.constant([source]), checked=False)) == [[source]]


def test_an_older_run_takes_sources_as_they_are():
    generator = ParallelTextInput.Params(normalize_text=False).Instantiate()
    source = "E\u0301. " * 50 + "狗"
    assert Texts(generator.Sentences(tf.constant([source]), checked=True)) == [[source]]


def test_a_paragraph_gives_what_its_sentences_give():
    p = Tiny().Task().Set(max_length_ratio=1, max_length_extra=0, **{"decode.num_hyps": 2})
    p.input = ParallelTextInput.Params(tokenizer=BYTES, most_sentences=1)
    with cluster_factory.SetEval(True):
        task = p.Instantiate()
        sources = tf.constant(["A!", "Bc.", "", "A! Bc."])
        found = NestedMap(task.TranslateText(sources)).Transform(np.array)
    assert found.topk_lens.tolist() == [[2, 2], [3, 3], [0, 0], [5, 5]]
    ids, texts = found.topk_ids, found.topk_decoded
    np.testing.assert_array_equal(ids[3], np.concatenate([ids[0, :, :2], ids[1, :, :3]], 1))
    assert texts[3].tolist() == (texts[0] + b" " + texts[1]).tolist()
    np.testing.assert_allclose(found.topk_scores[3], found.topk_scores[:2].mean(0), rtol=1e-5)
    *_, blank, paragraph = Results(found)
    assert paragraph["truncated"] is paragraph["alternatives"][0]["truncated"] is True
    assert blank == {"translation": "", "score": 0, "alternatives": []}


def test_sources_are_read_from_a_table(tmp_path):
    (path := tmp_path / "new.jsonl").write_text('{"translation": {"de": "Hund", "en": "dog"}}')
    handler = (
        Tiny().Task().Set(input=ParallelTextInput.Params()).Instantiate().CreatePredictHandler()
    )
    assert list(handler.Read(path)) == [(f"{path}:1", "dog")]


def test_multi30k_spells_plain_english_as_its_makers_did(shared):
    raw, tokenised = (
        gzip.decompress((shared / "data/mt/multi30k" / name).read_bytes()).decode().splitlines()
        for name in ("raw/val.en.gz", "tok/val.lc.norm.tok.en.gz")
    )
    generator = Multi30kInput.Params(characters="".join(set("".join(tokenised)))).Instantiate()

    def Spelt(lines):
        return [x for (x,) in Texts(generator.Sentences(tf.constant(lines), checked=False))]

    assert Spelt(tokenised) == tokenised
    assert np.mean(np.array(Spelt(raw)) == np.array(tokenised)) > 0.99


def test_every_kind_of_source_file_in_a_folder_is_translated(tmp_path):
    files = {"a.txt": "one", "b.csv": "source\ntwo", "c.json": '[{"source": "three"}]'}
    for name, content in (files | {"d.en": "four", "d.de": "vier"}).items():
        (tmp_path / name).write_text(content)

    def Echo(_, src_strings):
        texts = np.array(src_strings, object)[:, None]
        zeros = np.zeros(texts.shape)
        return {"topk_decoded": texts, "topk_scores": zeros, "topk_truncated": zeros}

    lines = Prediction(SentenceHandler(Languages()), [tmp_path]).Lines(Echo)
    assert [line["translation"] for line in lines] == ["one", "two", "three", "four"]


@pytest.mark.parametrize(("target", "source"), [("en", "de"), ("de", "fr")])
def test_the_targets_side_is_never_taken_for_the_source(tmp_path, target, source):
    (path := tmp_path / "new.csv").write_text(f"id,{target},{source}\n1,wanted,given\n")
    handler = SentenceHandler(Languages(target_name=target))
    assert [sentence for _, sentence in handler.Read(path)] == ["given"]
    assert not any(handler.Accepts(tmp_path / f"new.{target}{end}") for end in ("", ".txt"))
    path.write_text(f"id,{target}\n1,wanted\n")
    with pytest.raises(ValueError, match="no column is named source"):
        list(handler.Read(path))
