"""No model for a user's own data stops before it has read all of that data."""

import numpy as np
import pytest

from lingo import model_registry
from lingo.runs import experiment
from lingo.tasks.lm.params import own as lm_own
from lingo.tasks.mt.own_input import ParallelTextInput
from lingo.tasks.volume import planning
from tests.core.pretrained import tiny_models
from tests.tasks.asr import made_up as speech
from tests.tasks.image import made_up as pictures
from tests.tasks.lm import made_up as corpus
from tests.tasks.mt import made_up as pairs
from tests.tasks.text import made_up as texts
from tests.tasks.volume import made_up as volumes

MODELS = {
    "asr.own.Conformer": (speech, None),
    "asr.pretrained.Whisper": (speech, tiny_models.Folder("whisper")),
    "image.own.Classifier": (pictures, None),
    "image.pretrained.Classifier": (pictures, tiny_models.Folder("dinov2")),
    "lm.gpt2.Small": (corpus, tiny_models.Folder("gpt2")),
    "lm.own.Transformer": (corpus, None),
    "mt.own.Transformer": (pairs, None),
    "text.pretrained.Classifier": (texts, texts.TINY / "bert"),
    "volume.own.UNet": (volumes, None),
}


def Derived(model, folder, **settings):
    made_up, pretrained = MODELS[model]
    made_up.Write(folder)
    p = model_registry.GetParams(model, "Train")
    p.Set(**{"input.data_dir": str(folder)} | settings)
    if pretrained:
        p.task.pretrained = str(pretrained)
    experiment.Derive(model_registry.GetClass(model)(), p, [], {})
    return p


@pytest.mark.parametrize("model", [name for name in MODELS if not name.startswith("mt.")])
def test_a_huge_set_gets_a_whole_pass(model, tmp_path, monkeypatch):
    cls = model_registry.GetParams(model, "Train").input.cls
    monkeypatch.setattr(cls, "batches_per_epoch", 1_000_001)
    p = Derived(model, tmp_path)
    assert p.train.max_steps * p.train.accumulation_steps >= 1_000_001


def test_a_huge_set_of_pairs_gets_a_whole_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(ParallelTextInput, "rows_per_epoch", 1_000_001)
    p = Derived("mt.own.Transformer", tmp_path)
    assert p.train.max_steps == -(-1_000_001 // p.input.batch_size)


@pytest.mark.parametrize("model", ["asr.own.Conformer", "image.own.Classifier", "volume.own.UNet"])
def test_the_batches_of_a_pass_hold_every_example(model, tmp_path):
    generator = Derived(model, tmp_path).input.Set(batch_size=5).Instantiate()
    batches = generator.Order(0, once=False).take(generator.batches_per_epoch)
    assert set(np.concatenate([ids for _, ids in batches])) == set(range(len(generator.examples)))


def test_the_packed_batches_of_a_pass_have_room_for_every_pair(tmp_path):
    generator = Derived("mt.own.Transformer", tmp_path).input.Set(batch_size=1).Instantiate()
    batches = generator.Stream(0, once=False).take(generator.batches_per_epoch)
    count = sum(np.max(batch.src.segment_ids) for _, batch in batches)
    assert len(generator.examples) <= count <= 3 * len(generator.examples)


def test_a_text_beyond_the_most_steps_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lm_own.Transformer, "MAX_STEPS", 100)
    settings = {"input.batch_size": 1, "input.length": 2, "input.dev_share": 0}
    p = Derived("lm.own.Transformer", tmp_path, **settings)
    chars = sum(len(path.read_text()) for path in tmp_path.glob("*.txt"))
    assert 100 < p.train.max_steps == -(-chars // 2)


def test_volumes_beyond_the_most_steps_give_as_many_voxels_as_they_have(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_STEPS", (1, 1))
    monkeypatch.setattr(planning, "_MAX_PATCHES_PER_VISIT", 1)
    monkeypatch.setattr(planning, "PatchShape", lambda *_: (4, 4, 4))
    p = Derived("volume.own.UNet", tmp_path, **{"input.trim_padding": False})
    voxels = len(p.input.cls.ExamplesFor(p.input)) * 16 * 14 * 8
    assert p.train.max_steps * p.input.batch_size * 4**3 >= voxels
