"""From pairs to batches."""

import collections
import gzip
import hashlib

import numpy as np
import pytest

from lingo.core import tokenizers
from lingo.core.data.catalogue import indexed_input
from lingo.errors import DataError
from lingo.tasks.mt import multi30k_input
from lingo.tasks.mt.multi30k_input import Multi30kInput
from lingo.tasks.mt.own_input import ParallelTextInput
from tests.tasks.mt import made_up


def Input(folder, cls=ParallelTextInput, **settings):
    tokenizer = tokenizers.ByteTokenizer.Params()
    return cls.Params(data_dir=str(folder), tokenizer=tokenizer, **settings).Instantiate()


def Unpacked(generator, batch):
    """The pairs of a packed batch, each of which must be laid out as a row of its own would be."""
    src, tgt = (side.Transform(np.array) for side in (batch.src, batch.tgt))
    tokenizer, found = generator.tokenizer, []
    for side in (src, tgt):
        np.testing.assert_array_equal(side.paddings, side.segment_ids == 0)
    np.testing.assert_array_equal(tgt.weights, tgt.segment_ids > 0)
    for row in range(len(src.ids)):
        for segment in range(1, src.segment_ids[row].max() + 1):
            source = src.ids[row, src.segment_ids[row] == segment].tolist()
            ids, labels, positions = (
                tgt[key][row, tgt.segment_ids[row] == segment].tolist()
                for key in ("ids", "labels", "segment_pos")
            )
            assert source[-1] == labels[-1] == tokenizer.eos_id
            assert ids == [tokenizer.sos_id, *labels[:-1]] and positions == list(range(len(ids)))
            found.append((tokenizer.Decode(source), tokenizer.Decode(labels)))
    return found


@pytest.mark.parametrize("in_memory", [10**6, 0])
def test_training_packs_all_pairs_and_resumes_anywhere(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(indexed_input, "MAX_VALUES_IN_GRAPH", in_memory)
    generator = Input(made_up.Write(tmp_path), batch_size=1, num_samples=20)
    stream = list(generator.Stream(0, once=False).take(150))
    assert {tuple(batch.tgt.ids.shape) for _, batch in stream} == {(1, 64)}
    seen = [Unpacked(generator, batch) for _, batch in stream]
    wanted = [(pair.text, pair.label) for pair in generator.examples]
    assert len(wanted) == 20 and set(wanted) < set(made_up.Pairs(300))
    counts = collections.Counter(x for row in seen for x in row)
    assert counts.keys() == set(wanted)
    passes = [count / wanted.count(pair) for pair, count in counts.items()]
    assert max(passes) < 1.5 * min(passes)
    assert stream[-1][0] > 2**36, "The positions should cross into a second stretch."
    for at in (3, 148):
        [(position, batch)] = generator.Stream(int(stream[at][0]), once=False).take(1)
        assert (position, Unpacked(generator, batch)) == (stream[at + 1][0], seen[at + 1])


def test_one_pass_keeps_the_order_of_the_files(tmp_path):
    generator = Input(made_up.WriteMulti30k(tmp_path), Multi30kInput, split="test", batch_size=4)
    batches = [batch for _, batch in generator.Stream(0, once=True)]
    assert [len(batch.src.ids) for batch in batches] == [4, 3]
    rows = [batch.Transform(lambda x, i=i: x.numpy()[i]) for batch in batches for i in range(3)]
    wanted = made_up.Pairs(7, seed=2)
    for row, (source, target) in zip(rows, wanted[:3] + wanted[4:], strict=True):
        assert (row.src.text.decode(), row.tgt.text.decode()) == (source, target)
        labels = [*generator.tokenizer.Encode(target), 2]
        assert row.tgt.labels[row.tgt.weights > 0].tolist() == labels
        assert row.tgt.ids[row.tgt.paddings == 0].tolist() == [1, *labels[:-1]]
        assert generator.tokenizer.Decode(row.src.ids[row.src.paddings == 0]) == source


def test_long_pairs_are_left_out_of_training_and_refused_elsewhere(tmp_path):
    for split, (a, b, c) in (("train", "abc"), ("test", "def")):
        (tmp_path / f"{split}.src").write_text(f"{a * 69}\n{b}\n{c}\n")
        (tmp_path / f"{split}.tgt").write_text(f"A\n{'B' * 70}\nC\n")
    train = Input(tmp_path, max_length=70)
    assert train.lengths.tolist() == [[70, 2], [2, 2]]
    assert train.Summary().startswith("2 pairs") and train.row_length == 80
    assert f"Left out 1 more, as {tmp_path / 'train.src'}, line 2 and" in train.Summary()
    with pytest.raises(DataError, match=r"test.tgt, line 2: .* limit of 70 tokens"):
        Input(tmp_path, max_length=70, split="test").Summary()
    with pytest.raises(DataError, match=r"(?s)3 faults.*train.src, line 1"):
        Input(tmp_path, max_length=1).Summary()


def test_the_fingerprint_is_of_the_pairs_and_not_of_their_files(tmp_path):
    files = Input(made_up.Write(tmp_path / "files")).Fingerprint()
    assert Input(made_up.WriteTable(tmp_path / "table"), dev_share=0).Fingerprint() == files
    turned = Input(tmp_path / "files", source_name="tgt", target_name="src")
    assert turned.Fingerprint() != files


def test_download_fetches_what_is_missing(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(multi30k_input.download, "Download", lambda *args: asked.append(args))
    (made_up.WriteMulti30k(tmp_path) / "tok/val.lc.norm.tok.de.gz").unlink()
    generator = Input(tmp_path, Multi30kInput, split="dev")
    with pytest.raises(DataError, match=r"has no tok/val.lc.norm.tok.de. Add --download"):
        generator.Summary()
    generator.Download()
    [(url, target, _)] = asked
    assert url.endswith("/tok/val.lc.norm.tok.de") and target == tmp_path / "tok/val.lc.norm.tok.de"


def test_the_real_files_have_the_checksums_and_the_published_sizes(shared):
    folder = shared / "data/mt/multi30k"
    for name, checksum in multi30k_input._SHA256.items():
        content = gzip.decompress((folder / "tok" / f"{name}.gz").read_bytes())
        assert hashlib.sha256(content).hexdigest() == checksum
    test = Multi30kInput.ExamplesFor(Multi30kInput.Params(data_dir=str(folder), split="test"))
    assert (len(test), sum(len(pair.label.split()) for pair in test)) == (1000, 12103)
