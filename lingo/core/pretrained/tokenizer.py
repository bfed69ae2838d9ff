"""A published model's own tokenizer, run by the `tokenizers` library as it is."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lingo.core import extras, text_files
from lingo.core.data.tokenizers import BaseTokenizer
from lingo.core.params import Count, assets
from lingo.core.pretrained import config, word_pieces
from lingo.errors import DataError

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION_CONFIG = "generation_config.json"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
"""What a `tokenizer.json` must say of each added token."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
ALPHABET = [chr(256 + _OTHERS.index(byte) if byte in _OTHERS else byte) for byte in range(256)]
"""The character that stands for each byte in a byte-level vocabulary."""

_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in enumerate(ALPHABET)}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_ANY_TOKEN = "\ufdd0any token\ufdd1"  # Unicode keeps these code points out of proper text.


class HubTokenizer(BaseTokenizer):
    """Gives the ids of a `tokenizer.json`. A graph can decode with it, but cannot encode."""

    class Params(BaseTokenizer.Params):
        tokenizer_json: assets.File = None
        """The vocabulary and its rules. By default, those of the pretrained model."""
        tokenizer_config: assets.File = None
        """A `tokenizer_config.json`, for the special tokens and the chat template."""
        chat_template: str | None = None
        """A Jinja template in place of that config's."""
        end_ids: list[Count] = []
        """The ids that end a generated text, besides that of the config's `eos_token`."""

    def Encode(self, text: str) -> list[int]:
        """The ids of a text, with none added. A special token's spelling is that token."""
        return self._library.Encode(text)

    def EncodePlain(self, text: str, *, follows_token: bool = False) -> list[int]:
        """As `Encode`, but a special token's spelling stays text.

        Some tokenizers put a space before a text, unless it comes after a special token. Pass
        `follows_token` for that case.
        """
        if follows_token:
            return self._library.Encode(_ANY_TOKEN + text, plain=True)[1:]
        return self._library.Encode(text, plain=True)

    def EncodeForEncoder(
        self, texts: Sequence[str], limit: int | None = None
    ) -> tuple[list[int], list[int], int]:
        """One text or a pair, with the special tokens that an encoder such as BERT expects.

        Over the `limit`, the longer text loses its end. A special token's spelling stays text.

        Returns:
            The ids, the segment of each, and how many there were before any were cut.
        """
        ids, segments = self._library.EncodeWhole(texts)
        length = len(ids)
        if limit is None or length <= limit:
            return ids, segments, length
        lengths = [len(self.EncodePlain(text)) for text in texts]
        budget = limit - (length - sum(lengths))
        if budget < len(texts):
            raise DataError(f"A limit of {limit} tokens leaves no room for the text.")
        # Where each text ends in `ids`. The last comes first, so that cutting it moves no other.
        ends = [length - len(self.suffix_ids), len(self.prefix_ids) + lengths[0]][: len(texts)]
        new_lengths = _TruncatedLengths(lengths, budget)
        for end, old_length, new_length in zip(ends, lengths[::-1], new_lengths[::-1], strict=True):
            start = end - old_length + new_length
            del ids[start:end], segments[start:end]
        return ids, segments, length

    def Decode(self, ids: Iterable[int]) -> str:
        """Decodes ids to text, skipping any that the vocabulary does not have."""
        known = [int(i) for i in ids if 0 <= i < self.vocab_size]
        return str(self._library.tokenizer.decode(known, skip_special_tokens=False))

    def TokenId(self, spelling: str) -> int | None:
        """Returns the id of the token with this spelling, or None."""
        token_id: int | None = self._library.tokenizer.token_to_id(spelling)
        return token_id

    def TokenNames(self) -> list[str]:
        return super().TokenNames() if self.params.tokenizer_json else []

    @functools.cached_property
    def unknown_id(self) -> int:
        """The id of the unknown token, or -1 if there is none."""
        return self._library.unknown_id

    @property
    def prefix_ids(self) -> list[int]:
        """The ids that the tokenizer puts before a text, such as a start token."""
        return self._library.PrefixAndSuffixIds()[0]

    @property
    def suffix_ids(self) -> list[int]:
        """The ids that the tokenizer puts after a text."""
        return self._library.PrefixAndSuffixIds()[1]

    @property
    def end_ids(self) -> list[int]:
        return list(dict.fromkeys([self.eos_id, *self.params.end_ids]))

    @property
    def added_tokens(self) -> dict[str, int]:
        """The id of each token that is found by its spelling, before the text is cut up."""
        return {token["content"]: token["id"] for token in self._library.added}

    @property
    def special_ids(self) -> frozenset[int]:
        """The ids of the added tokens that are special, and so never part of plain text."""
        return frozenset(token["id"] for token in self._library.added if token.get("special"))

    @property
    def special_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token`, `eos_token` and the like, as a chat template reads them."""
        return _NamedTokens(self._config)

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns a conversation into text, if the model has one."""
        template = self.params.chat_template or self._config.get("chat_template")
        if isinstance(template, list):
            named = {x.get("name"): x.get("template") for x in template if isinstance(x, dict)}
            template = named.get("default")
        return template if isinstance(template, str) and template else None

    def _SpecialIds(self) -> dict[str, int]:
        """The ids of unk, sos and eos. That of eos stands in for either of the others.

        It is the first that exists of `eos_token`, `end_ids`, `sep_token` and a text's suffix.
        """
        named = {key: self.TokenId(spelling) for key, spelling in self.special_tokens.items()}
        ends = [named.get("eos_token"), *self.params.end_ids, named.get("sep_token")]
        eos = next((i for i in [*ends, *self.suffix_ids] if i is not None), None)
        if eos is None:
            raise DataError(
                f"{self.path}: no token ends a text. Name one as eos_token in the model's "
                f"{TOKENIZER_CONFIG}, or set the tokenizer's end_ids."
            )
        found = {"unk": named.get("unk_token"), "sos": named.get("bos_token"), "eos": eos}
        return {kind: eos if token_id is None else token_id for kind, token_id in found.items()}

    def _Spellings(self) -> list[bytes]:
        library = self._library
        spelt = {i: library.Spell(piece) for piece, i in library.tokenizer.get_vocab().items()}
        spelt |= {i: spelling.encode() for spelling, i in self.added_tokens.items()}
        return [spelt.get(i, b"") for i in range(max(spelt) + 1)]

    def _Lead(self) -> bytes:
        return self._library.Lead()

    @functools.cached_property
    def _library(self) -> _LoadedTokenizer:
        if not (file := self.params.tokenizer_json):
            raise DataError("HubTokenizer has no vocabulary. Set its tokenizer_json.")
        return _Load(assets.Read(file), file)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        file = self.params.tokenizer_config
        return config.ReadJson(Path(file), assets.Read(file)) if file else {}


def _TruncatedLengths(lengths: Sequence[int], budget: int) -> list[int]:
    """Returns how many tokens to keep of one text or two, to fit in `budget` tokens.

    >>> [_TruncatedLengths(lengths, 5) for lengths in ([9], [9, 1], [9, 8], [8, 8])]
    [[5], [4, 1], [3, 2], [2, 3]]
    """
    if len(lengths) == 1:
        return [budget]
    short = min(*lengths, budget // 2)
    return [budget - short, short] if lengths[0] > lengths[1] else [short, budget - short]


def ParamsOf(folder: Path) -> HubTokenizer.Params:
    """The tokenizer in a model's folder. Its files become assets, so that a run keeps them."""
    path = folder / TOKENIZER
    if not path.is_file() and not (folder / word_pieces.VOCAB).is_file():
        raise DataError(
            f"{folder} has no {TOKENIZER}. For a model of the hub, add --download. For a folder, "
            "transformers writes one: AutoTokenizer.from_pretrained(path).save_pretrained(path)."
        )
    settings = config.ReadOptionalJson(folder / SPECIAL_TOKENS)
    settings |= config.ReadOptionalJson(folder / TOKENIZER_CONFIG)
    if (folder / CHAT_TEMPLATE).is_file():
        settings["chat_template"] = text_files.ReadText(folder / CHAT_TEMPLATE)
    if path.is_file():
        content = _WithoutLimits(assets.Read(str(path)), path)
        if settings.get("legacy") is False and "Llama" in str(settings.get("tokenizer_class")):
            content = _WithoutLegacySpaces(content, path)
    else:
        path, settings = folder / word_pieces.VOCAB, word_pieces.SPECIAL_TOKENS | settings
        fields = config.Config(settings, folder / TOKENIZER_CONFIG)
        content = json.dumps(word_pieces.Spec(path, fields, _NamedTokens(settings))).encode()
    content = _WithConfigTokens(config.Config(settings, folder / TOKENIZER_CONFIG), path, content)
    return HubTokenizer.Params(
        tokenizer_json=assets.Put(TOKENIZER, content),
        tokenizer_config=assets.Put(TOKENIZER_CONFIG, json.dumps(settings, indent=2).encode()),
        end_ids=_EndIds(folder),
    )


def _WithoutLimits(content: bytes, path: Path) -> bytes:
    """Removes truncation and padding from a `tokenizer.json`, so that no client applies them."""
    spec = config.ReadJson(path, content)
    if not (spec.get("truncation") or spec.get("padding")):
        return content
    return json.dumps(spec | {"truncation": None, "padding": None}).encode()


def _WithoutLegacySpaces(content: bytes, path: Path) -> bytes:
    """Stops an older Llama `tokenizer.json` from adding a space after each special token."""
    spec = config.ReadJson(path, content)
    steps = (spec.get("normalizer") or {}).get("normalizers", [])
    if [step.get("type") for step in steps] != ["Prepend", "Replace"]:
        return content
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first"}
    spec |= {"normalizer": None, "pre_tokenizer": spaces | {"split": False}}
    return json.dumps(spec).encode()


def _WithConfigTokens(settings: config.Config, path: Path, content: bytes) -> bytes:
    """A `tokenizer.json`, with the tokens that only its config names, as transformers adds them.

    An added token that the embedding has no row for, such as Gemma 3's for a picture, is left out.
    """
    library, listed = _Load(content, str(path)), settings.Section("added_tokens_decoder")
    in_order = sorted(listed.values, key=lambda number: (len(number), number))
    wanted = [listed.Section(number).values for number in in_order]
    wanted += ({"content": x, "special": True} for x in _NamedTokens(settings.values).values())
    added = {token["content"]: token for token in library.added}
    next_id = library.next_id
    for token in wanted:
        spelling = token.get("content")
        if spelling and isinstance(spelling, str) and spelling not in added:
            token_id = library.tokenizer.token_to_id(spelling)
            if token_id is None:
                token_id, next_id = next_id, next_id + 1
            flags = {flag: bool(token.get(flag)) for flag in TOKEN_FLAGS}
            added[spelling] = {"id": token_id, "content": spelling, **flags}
    rows = config.ReadOptionalJson(path.with_name("config.json")).get("vocab_size")
    tokens = [token for token in added.values() if type(rows) is not int or token["id"] < rows]
    if tokens == library.added:
        return content
    return json.dumps(json.loads(content) | {"added_tokens": tokens}).encode()


def _NamedTokens(settings: dict[str, Any]) -> dict[str, str]:
    """The spelling of each token that a `tokenizer_config.json` names, such as `eos_token`."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
    return {key: value for key, value in named.items() if isinstance(value, str)}


def _EndIds(folder: Path) -> list[int]:
    """Returns the ids at which transformers stops generating."""
    for path in (folder / GENERATION_CONFIG, folder / "config.json"):
        fields = config.Config(config.ReadOptionalJson(path), path)
        given = fields.Get("eos_token_id", [])
        ids = given if isinstance(given, list) else [given]
        if not all(type(i) is int and i >= 0 for i in ids):
            fields.Refuse("eos_token_id", "must be an id or a list of ids")
        if ids:
            return ids
    return []


class _LoadedTokenizer:
    """A `tokenizer.json` in the `tokenizers` library, before or after that library's version 1."""

    def __init__(self, content: bytes) -> None:
        spec = json.loads(content)
        self.added: list[dict[str, Any]] = spec.get("added_tokens") or []
        decoder = spec.get("decoder") or {}
        self._decoders = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        # A file may ask for every text to be cut or padded to one length.
        self._json = json.dumps(spec | {"truncation": None, "padding": None})
        self.tokenizer = _Parse(self._json)
        self._is_compiled = hasattr(self.tokenizer, "compile")
        if self._is_compiled:
            self.tokenizer = self.tokenizer.compile()
        model = spec["model"]
        by_name = model.get("unk_token") and self.tokenizer.token_to_id(model["unk_token"])
        self.unknown_id: int = next(i for i in (model.get("unk_id"), by_name, -1) if type(i) is int)

    def Encode(self, text: str, *, plain: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()
        tokenizer = self._plain_tokenizer if plain else self.tokenizer
        options = {"encode_special_tokens": plain} if self._is_compiled else {}
        return list(tokenizer.encode(text, add_special_tokens=False, **options).ids)

    def EncodeWhole(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """The ids and the segments of one plain text or two, with the tokens that are added."""
        texts = tuple(text.encode(errors="replace").decode() for text in texts)
        if self._is_compiled:
            given = texts if len(texts) > 1 else texts[0]
            encoding = self.tokenizer.encode(given, encode_special_tokens=True)
        else:
            encoding = self._plain_tokenizer.encode(*texts)
        return list(encoding.ids), list(encoding.type_ids)

    def PrefixAndSuffixIds(self) -> tuple[list[int], list[int]]:
        """The ids that are added before a text, and after it."""
        bare, whole = self.Encode("a"), list(self.tokenizer.encode("a").ids)
        start = whole.index(bare[0])
        return whole[:start], whole[start + len(bare) :]

    def Spell(self, piece: str) -> bytes:
        """The bytes that a piece of the vocabulary adds to a text."""
        if "ByteLevel" in self._decoders:
            return b"".join(_BYTE_OF_LETTER.get(letter, letter.encode()) for letter in piece)
        if "WordPiece" in self._decoders:
            prefix = self._decoders["WordPiece"]["prefix"]
            return (
                piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
            ).encode()
        if "ByteFallback" in self._decoders and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._decoders.keys() & {"Metaspace", "Replace"}:
            return piece.replace("\u2581", " ").encode()
        return piece.encode()

    def Lead(self) -> bytes:
        """The space that encoding puts before a text and decoding takes off again, or nothing."""
        ids = self.Encode("a")
        spelt = b"".join(self.Spell(self.tokenizer.id_to_token(i)) for i in ids)
        return b" " if spelt.startswith(b" ") and self.tokenizer.decode(ids) == "a" else b""

    @functools.cached_property
    def _plain_tokenizer(self) -> Any:
        """A copy of the tokenizer that reads special tokens as plain text, and has `_ANY_TOKEN`."""
        marker = {"id": self.next_id, "content": _ANY_TOKEN, **dict.fromkeys(TOKEN_FLAGS, False)}
        spec = json.loads(self._json) | {"added_tokens": [*self.added, marker]}
        tokenizer = _Parse(json.dumps(spec))
        if self._is_compiled:
            return tokenizer.compile()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @property
    def next_id(self) -> int:
        """The id that one more token would get."""
        return int(max(self.tokenizer.get_vocab().values(), default=-1)) + 1


def _Parse(spec: str) -> Any:
    library = extras.Import("tokenizers", "A pretrained model's tokenizer")
    return library.Tokenizer.from_str(spec)


# Each data set has a tokenizer of its own, so they share the parsed file.
_LoadCached = functools.lru_cache(maxsize=2)(_LoadedTokenizer)


def _Load(content: bytes, name: str) -> _LoadedTokenizer:
    # This comes first, so that a missing library is not reported as a bad file.
    extras.Import("tokenizers", "A pretrained model's tokenizer")
    try:
        return _LoadCached(content)
    except Exception as error:  # The library raises a bare Exception.
        raise DataError(f"{name} is not a tokenizer that lingo can read: {error}.") from None
