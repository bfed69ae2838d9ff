"""A run's tokenizer as the files that transformers reads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from lingo.core.data.tokenizers import BaseTokenizer
from lingo.core.params import assets
from lingo.core.pretrained import config, tokenizer
from lingo.errors import UserError

_ROLES = ("unk_token", "bos_token", "eos_token")
_GENERIC_CLASS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
}


def TokenizerFiles(
    source: BaseTokenizer,
    *,
    keeps_class: bool = True,
    adds_start: bool = False,
    composes_accents: bool = False,
    encoder_length: int | None = None,
    repetition_penalty: float = 1.0,
) -> dict[str, bytes]:
    """Returns the tokenizer's files by name. A published tokenizer is written unchanged.

    Args:
        source: The tokenizer.
        keeps_class: False names transformers' generic class in place of the published one. That
            runs `tokenizer.json` as it is, where some others put in rules of their own.
        adds_start: For a vocabulary that lingo learned, puts the start token before each text.
        composes_accents: For such a vocabulary, first brings each text to Unicode's form NFC.
        encoder_length: For an encoder, which generates nothing, the most tokens that it reads.
        repetition_penalty: For a decoder, the penalty that transformers is to generate with.
    """
    p = source.params
    if "tokenizer_json" in p:
        content = assets.Read(p.Get("tokenizer_json"))
    else:
        content = _Json(_Spec(source, adds_start, composes_accents))
    if "tokenizer_config" in p and (file := p.Get("tokenizer_config")):
        settings = config.ReadJson(Path(file), assets.Read(file))
        settings |= {} if keeps_class else _GENERIC_CLASS
        if template := p.Get("chat_template"):
            settings["chat_template"] = template
    else:
        spelling = {token["id"]: token["content"] for token in json.loads(content)["added_tokens"]}
        ids = zip(_ROLES, (source.unk_id, source.sos_id, source.eos_id), strict=True)
        settings = {role: spelling[i] for role, i in ids if i in spelling} | _GENERIC_CLASS
    files = {tokenizer.TOKENIZER: content}
    if isinstance(settings.get("chat_template"), str):
        files[tokenizer.CHAT_TEMPLATE] = settings.pop("chat_template").encode()
    if encoder_length:
        settings["model_max_length"] = encoder_length
        return files | {tokenizer.TOKENIZER_CONFIG: _Json(settings)}
    generation: dict[str, Any] = {
        "bos_token_id": source.sos_id,
        "eos_token_id": source.end_ids,
        "pad_token_id": source.eos_id,
    }
    if repetition_penalty != 1:
        generation["repetition_penalty"] = repetition_penalty
    files[tokenizer.GENERATION_CONFIG] = _Json(generation)
    return files | {tokenizer.TOKENIZER_CONFIG: _Json(settings)}


def _Spec(source: BaseTokenizer, adds_start: bool, composes_accents: bool) -> dict[str, Any]:
    """Returns the contents of `tokenizer.json` for a vocabulary that lingo learned."""
    pairs = source.AsBytePairs()
    if pairs is None:
        raise UserError(
            f"Hugging Face's format cannot express this {type(source).__name__}. It can express "
            "characters, bytes, and a SentencePiece model that lingo learned."
        )
    pieces = pairs.pieces
    flags = dict.fromkeys(tokenizer.TOKEN_FLAGS, False) | {"special": True}
    special = sorted({source.unk_id, source.sos_id, source.eos_id})
    normalizers = [{"type": "NFC"}] if composes_accents else []
    decoders: list[dict[str, Any]] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if pairs.adds_space:
        normalizers.append({"type": "Prepend", "prepend": " "})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": pieces[i], **flags} for i in special],
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "post_processor": _StartingWith(pieces, source.sos_id) if adds_start else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": pieces[source.unk_id],
            "byte_fallback": "<0x00>" in pieces,
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": pairs.merges,
        },
    }


def _StartingWith(pieces: list[str], start_id: int) -> dict[str, Any]:
    """Returns the `post_processor` that puts the start token before each text."""
    name = pieces[start_id]
    start = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": part, "type_id": 0}} for part in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {name: {"id": name, "ids": [start_id], "tokens": [name]}},
    }


def _Json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=2).encode()
