"""Checks a real model of each architecture for pictures, text and speech against transformers.

    python benchmarks/agreement.py PYTHON PICTURE RECORDING [--only MODEL_TYPE ...]

PYTHON has torch, torchvision, transformers and soundfile. PICTURE is a photograph, and RECORDING
is up to 30 seconds of speech at 16 kHz. A model that is not in the hub's cache is fetched.

Each library starts from the file or the text, and does its own preprocessing. They are compared
twice. First both have the published model. Then lingo tunes it for two steps on made-up data, and
transformers loads the export. It prints a line of JSON for each model, with each difference as a
share of the largest output, and exits with 1 if any is over 1e-4.
"""

from __future__ import annotations

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import tensorflow as tf
from PIL import Image

import lingo
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import audio
from lingo.tasks.asr.pretrained.features import RATE
from lingo.tasks.text.input_generator import BETWEEN_PAIR

TOLERANCE = 1e-4
TEXT_BATCHES = [
    [["Where is my card?"], ["Grüße aus Köln, 日本語も 🙂"], ["It's a dull film: 2/10, sadly."]],
    [["Who wrote it?", "The book was written in 1851."]],
    [["A text that is longer than any model's limit. " * 60]],
]
"""A batch with padding, a pair, and a text that is cut."""
TRANSCRIPT = "There is iron, they say, in all our blood."
"""Whisper's logits are compared after each token of its prompt and of this."""

_PEER = """
import json, os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
import numpy, soundfile, torch, transformers
from PIL import Image
torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

def Load(kind, source):
    model, report = kind.from_pretrained(source, output_loading_info=True)
    assert not any("pooler" not in key for key in report["missing_keys"]), report
    return model

def Pictures(source, has_head, path):
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    batch = processor(Image.open(path), return_tensors="pt")
    if has_head:
        return Load(transformers.AutoModelForImageClassification, source)(**batch).logits
    vectors = Load(transformers.AutoModel, source)(**batch).last_hidden_state
    return torch.cat([vectors[:, 0], vectors[:, 1:].mean(1)], 1)

def Texts(source, has_head, batches, limit):
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(source), []
    kind = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    model = Load(kind, source)
    for texts in batches:
        options = {"padding": True, "truncation": True, "max_length": limit, "return_tensors": "pt"}
        batch = tokenizer(*map(list, zip(*texts)), **options)
        outputs, mask = model(**batch), batch["attention_mask"][:, :, None]
        rows.append(outputs.logits if has_head else (outputs[0] * mask).sum(1) / mask.sum(1))
    return torch.cat(rows)

def Speech(source, path, transcript):
    processor = transformers.WhisperProcessor.from_pretrained(source)
    sound, rate = soundfile.read(path)
    features = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
    text = f"<|startoftranscript|><|en|><|transcribe|><|notimestamps|> {transcript}"
    ids = processor.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    model = Load(transformers.WhisperForConditionalGeneration, source)
    return model(features, decoder_input_ids=ids).logits

for line in sys.stdin:
    name, *arguments = json.loads(line)
    function = {"Pictures": Pictures, "Texts": Texts, "Speech": Speech}[name]
    print(json.dumps(function(*arguments).tolist()), flush=True)
"""

Request = list[Any]
"""The name of one of the peer's functions, and its arguments."""


def Pictures(task: Any, source: str, given: argparse.Namespace) -> tuple[Any, Request]:
    fetches = task.ClassifyFiles(tf.constant([given.picture.read_bytes()]))
    request = ["Pictures", source, "logits" in fetches, str(given.picture)]
    return fetches.get("logits", fetches["embedding"]), request


def Texts(task: Any, source: str, given: argparse.Namespace) -> tuple[Any, Request]:
    rows = []
    for texts in TEXT_BATCHES:
        batch = task.input.Collate([task.input.Encode(BETWEEN_PAIR.join(x))[0] for x in texts])
        fetches = task.Classify(NestedMap(batch))
        rows.append(fetches.get("logits", fetches["embedding"]))
    # An export must know its limit. A sentence-transformer has it where transformers does not look.
    limit = task.input.params.max_length if source == task.params.pretrained else None
    return np.concatenate(rows), ["Texts", source, bool(task.classes), TEXT_BATCHES, limit]


def Speech(task: Any, source: str, given: argparse.Namespace) -> tuple[Any, Request]:
    network, theta = task.network, task.theta.network
    encoded = network.encoder.FProp(theta.encoder, audio.Read(given.recording, RATE)[None])
    prompt = task.tokens.Prompt(task.tokens.languages["en"])
    ids = tf.constant([[*prompt, *task.tokens.Encode(TRANSCRIPT)]])
    logits = network.decoder.Logits(
        theta.decoder, network.decoder.FProp(theta.decoder, ids, encoded)
    )
    return logits, ["Speech", source, str(given.recording), TRANSCRIPT]


def WritePictures(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(6):
        path = folder / f"class {number % 3}/{number}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(256, size=[8, 8, 3], dtype=np.uint8)).save(path)


def WriteTexts(folder: Path) -> None:
    rows = [f"{word} number {n},{word}" for word in ("card", "film", "book") for n in range(2)]
    (folder / "train.csv").write_text("\n".join(["text,label", *rows]))


def WriteSpeech(folder: Path) -> None:
    time = np.arange(RATE) / RATE
    soundfile.write(folder / "tone.wav", 0.3 * np.hanning(RATE) * np.sin(2000 * time), RATE)
    (folder / "train.csv").write_text("path,text\ntone.wav,A tone.\n")


class Kind(NamedTuple):
    """How the models of one of lingo's tasks are run and tuned."""

    model: str
    compute: Callable[[Any, str, argparse.Namespace], tuple[Any, Request]]
    """Gives a task's outputs, and the request for those of the model that a source names."""
    write_data: Callable[[Path], None]
    serving: Mapping[str, Any]
    tuning: Mapping[str, Any]
    """Overrides. Only the last layers are tuned, which saves time and memory."""


PICTURES = Kind(
    "image.pretrained.Classifier",
    Pictures,
    WritePictures,
    {},
    {"task.tuned_layers": 1, "input.batch_size": 4},
)
TEXTS = Kind(
    "text.pretrained.Classifier",
    Texts,
    WriteTexts,
    {"task.normalize_embedding": False},
    {"train.bprop_variable_filter": "/(pooler|head)/"},
)
SPEECH = Kind(
    "asr.pretrained.Whisper",
    Speech,
    WriteSpeech,
    {},
    {"task.language": "en", "train.accumulation_steps": 1, "train.lora.pattern": "/decoder/stack/"},
)
MODELS = {
    "vit": (PICTURES, "google/vit-base-patch16-224"),
    "dinov2": (PICTURES, "facebook/dinov2-small"),
    "resnet": (PICTURES, "microsoft/resnet-50"),
    "bert": (TEXTS, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": (TEXTS, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "roberta": (TEXTS, "FacebookAI/roberta-base"),
    "xlm-roberta": (TEXTS, "FacebookAI/xlm-roberta-base"),
    "whisper": (SPEECH, "openai/whisper-tiny"),
}


def Difference(ours: Any, theirs: Any) -> float:
    """The largest difference, as a share of their largest output."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise SystemExit(f"lingo's outputs are {ours.shape}, and transformers' {theirs.shape}.")
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def Compare(
    kind: Kind, source: str, given: argparse.Namespace, ask: Callable[[Request], Any]
) -> dict[str, float]:
    """The differences for a model as it was published, and as it is exported after tuning."""
    with tempfile.TemporaryDirectory() as scratch:
        logdir, data = Path(scratch, "run"), Path(scratch, "data")
        run = lingo.Load(
            logdir, model=kind.model, pretrained=source, download=True, overrides=kind.serving
        )
        ours, request = kind.compute(run.task, source, given)
        differences = {"published": Difference(ours, ask(request))}
        del run
        gc.collect()

        data.mkdir()
        kind.write_data(data)
        overrides = {"input.dev_share": 0.0, "train.fuse_kernels": False, **kind.tuning}
        options: dict[str, Any] = {"job": "trainer", "max_steps": 2, "overrides": overrides}
        run = lingo.Train(kind.model, pretrained=source, data_dir=data, logdir=logdir, **options)
        gc.collect()
        export = run.Export("huggingface")["huggingface"]["path"]
        ours, request = kind.compute(run.task, export, given)
        return differences | {"exported": Difference(ours, ask(request))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("picture", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    given = parser.parse_args()
    all_agree, pipe = True, subprocess.PIPE
    with subprocess.Popen([given.python, "-c", _PEER], stdin=pipe, stdout=pipe, text=True) as peer:

        def Ask(request: Request) -> Any:
            assert peer.stdout is not None
            print(json.dumps(request), file=peer.stdin, flush=True)
            if not (reply := peer.stdout.readline()):
                raise SystemExit("transformers has failed. Its messages are above.")
            return json.loads(reply)

        for model_type in given.only:
            kind, source = MODELS[model_type]
            differences = Compare(kind, source, given, Ask)
            gc.collect()
            all_agree &= all(difference <= TOLERANCE for difference in differences.values())
            print(
                json.dumps({"model_type": model_type, "model": source, **differences}), flush=True
            )
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
