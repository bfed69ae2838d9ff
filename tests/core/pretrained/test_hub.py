"""Fetching a model, with the hub's own client and a hub on the loopback address."""

import pytest

from lingo.core import pretrained
from lingo.errors import DataError, RunError, UserError
from lingo.tasks.lm.layers import DecoderLm
from tests.core.pretrained import tiny_models
from tests.core.pretrained.loopback_hub import hub as hub

NAME, WEIGHTS = "made/up", "model.safetensors"


def Download():
    pretrained.Download(NAME, pretrained.DECODER, DecoderLm.Params())


def test_only_download_fetches_and_only_what_is_read(hub, tmp_path):
    folder = tiny_models.Copy("llama3", tmp_path / "model")
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (folder / name).write_text("not wanted")
    hub.Publish(NAME, folder)
    with pytest.raises(DataError, match="Add --download"):
        pretrained.Open(NAME)
    assert not hub.requests
    Download()
    Download()
    wanted = {path.name for path in tiny_models.Folder("llama3").glob("[!e]*")}
    assert hub.requests[0] == ("config.json", 0)
    assert sorted(name for name, _ in hub.requests) == sorted(wanted)
    expected = tiny_models.Expected("llama3")
    logits = tiny_models.Logits(tiny_models.Load(NAME), expected["ids"])
    tiny_models.AssertLogitsAgree(logits, expected["logits"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, 'made/up/config.json: model_type is "mamba"'),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"hidden_size": 2**20, "intermediate_size": 2**24}, "does not fit in memory.* GB"),
    ],
)
def test_a_refusal_costs_only_the_config(hub, tmp_path, fields, message):
    hub.Publish(NAME, tiny_models.Copy("llama", tmp_path / "model", **fields))
    with pytest.raises(UserError, match=message):
        Download()
    assert hub.requests == [("config.json", 0)]


def test_what_the_hub_will_not_give_is_named(hub):
    with pytest.raises(DataError, match="no public model"):
        Download()
    hub.Publish(NAME, tiny_models.Folder("llama"))
    hub.gated.add(NAME)
    with pytest.raises(DataError, match="made/up is gated"):
        Download()
    hub.gated.clear()
    hub.models[NAME]["pytorch_model.bin"] = hub.models[NAME].pop(WEIGHTS)
    with pytest.raises(DataError, match=r"reads no pytorch_model\.bin"):
        Download()
    assert ("pytorch_model.bin", 0) not in hub.requests


@pytest.mark.parametrize(("heeds_ranges", "second_start"), [(True, 5000), (False, 0)])
def test_a_download_that_is_cut_off_resumes(hub, heeds_ranges, second_start):
    hub.Publish(NAME, tiny_models.Folder("llama"))
    hub.cut_after, hub.heeds_ranges = 5000, heeds_ranges
    with pytest.raises(RunError, match="bytes early"):
        Download()
    with pytest.raises(DataError, match="Add --download"):
        pretrained.Open(NAME)
    Download()
    assert [start for name, start in hub.requests if name == WEIGHTS] == [0, second_start]
    assert (pretrained.Open(NAME).folder / WEIGHTS).read_bytes() == hub.models[NAME][WEIGHTS]


@pytest.mark.parametrize(("kept", "is_whole"), [(lambda x: x, True), (lambda x: b"junk", False)])
def test_what_an_earlier_download_left_is_checked(hub, tmp_path, kept, is_whole):
    hub.Publish(NAME, tiny_models.Folder("llama"))
    hub.cut_after = 10
    with pytest.raises(RunError):
        Download()
    (partial,) = tmp_path.rglob("*.part")
    partial.write_bytes(kept(hub.models[NAME][WEIGHTS]))
    if not is_whole:
        with pytest.raises(RunError, match="wrong checksum"):
            Download()
    Download()
    assert (pretrained.Open(NAME).folder / WEIGHTS).read_bytes() == hub.models[NAME][WEIGHTS]


@pytest.mark.parametrize("source", ["", "no/such/folder", "../absent"])
def test_what_is_neither_a_folder_nor_a_name(source):
    with pytest.raises(DataError, match="neither a folder nor the name"):
        pretrained.Open(source)
