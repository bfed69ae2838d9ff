"""Writes the tiny random Whispers that the tests read, and what transformers computes with them.

    PYTHON tools/record_tiny_whispers.py

PYTHON has torch, transformers and soundfile, and needs no lingo. Each model goes into its own
folder of tests/core/pretrained/tiny, beside a recording. For that, `expected.npz` holds the
features, the logits after some ids, and the greedy ids with the language detected and set.
"""

# It runs beside transformers, with other libraries than those that mypy finds here.
# mypy: ignore-errors

from __future__ import annotations

import json
import shutil

import numpy as np
import soundfile
import tokenizers
import torch
import transformers
from record_tiny_models import CORPUS, FOLDER
from tokenizers import decoders, models, pre_tokenizers, trainers

SECONDS = 4
LANGUAGES = ["en", "zh", "fr"]
CONTROLS = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
SPECIAL = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *LANGUAGES, *CONTROLS)]
MODELS = {"whisper": (80, True), "whisper_en": (128, False)}
"""The mel bins of each, and whether it is multilingual."""


def RecordTokenizer(folder):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet))
    inner.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=SPECIAL[0])
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), "utf-8")
    return tokenizer


def RecordSound(path):
    """A vowel of rising pitch, in faint noise."""
    time = np.arange(6500) / 16000
    phase = 2 * np.pi * (120 + 60 * time) * time
    vowel = np.hanning(len(time)) * sum(np.sin(n * phase) / n for n in range(1, 30))
    soundfile.write(path, 0.2 * vowel + np.random.RandomState(0).normal(0, 1e-3, len(time)), 16000)


def MakeModel(ids, num_bins):
    end, start = ids[SPECIAL[0]], ids[SPECIAL[1]]
    config = transformers.WhisperConfig(
        vocab_size=len(ids),
        num_mel_bins=num_bins,
        d_model=12,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=10,
        decoder_layers=2,
        decoder_attention_heads=3,
        decoder_ffn_dim=14,
        max_source_positions=50 * SECONDS,
        max_target_positions=24,
        decoder_start_token_id=start,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end),
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        # Small embeddings of the tokens keep it from only repeating its last one.
        spread = 0.1 if "conv" in key else 0.3 if "embed_tokens" in key else 0.5
        spread = 2.0 if "decoder.embed_positions" in key else spread
        weight.normal_(float(weight.ndim == 1 and key.endswith("weight")), spread)
    generation = model.generation_config
    generation.max_length, generation.no_timestamps_token_id = 24, ids["<|notimestamps|>"]
    generation.suppress_tokens = [ids["("], *range(end + 1, len(ids))]
    generation.begin_suppress_tokens = [end]
    generation._from_model_config = False
    return model.half().float()


def Record(folder, num_bins, is_multilingual):
    ids = RecordTokenizer(folder).get_vocab()
    RecordSound(folder / "sound.wav")
    extractor = transformers.WhisperFeatureExtractor(num_bins, chunk_length=SECONDS)
    extractor.save_pretrained(folder)
    sound, rate = soundfile.read(folder / "sound.wav")
    features = extractor(sound, sampling_rate=rate, return_tensors="pt").input_features

    model = MakeModel(ids, num_bins)
    generation = model.generation_config
    generation.is_multilingual = is_multilingual
    if is_multilingual:
        generation.lang_to_id = {f"<|{code}|>": ids[f"<|{code}|>"] for code in LANGUAGES}
        generation.task_to_id = {name: ids[f"<|{name}|>"] for name in CONTROLS[:2]}
        generation.alignment_heads = [[0, 1], [1, 2]]
    options = {"task": "transcribe"} if is_multilingual else {}
    # Suppress what it would write, so that the rules cannot be ignored unnoticed.
    free = model.generate(features, **options)[0].tolist()
    generation.begin_suppress_tokens.append(free[0])
    generation.suppress_tokens.append(free[-1])

    given = torch.randint(0, len(ids), [1, 9])
    expected = {
        "features": features[0, :, :48].T,
        "ids": given[0],
        "logits": model(features, decoder_input_ids=given).logits[0],
        "greedy": model.generate(features, **options)[0],
    }
    if is_multilingual:
        expected["language"] = model.detect_language(features)[0]
        for code in LANGUAGES:
            expected[f"greedy_{code}"] = model.generate(features, language=code, **options)[0]
    np.savez_compressed(folder / "expected.npz", **expected)
    model.half().save_pretrained(folder)
    print({key: x.tolist() for key, x in expected.items() if key.startswith(("greedy", "lang"))})


def main() -> None:
    torch.set_grad_enabled(False)
    for name, (num_bins, is_multilingual) in MODELS.items():
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        Record(FOLDER / name, num_bins, is_multilingual)


if __name__ == "__main__":
    main()
