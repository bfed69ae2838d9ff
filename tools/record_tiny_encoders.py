"""Writes the tiny random encoders of text that the tests read, and what they compute.

    PYTHON tools/record_tiny_encoders.py

PYTHON has torch and transformers, and needs no lingo. Each model goes into its own folder of
tests/tasks/text/tiny. Beside it, `expected.json` has what transformers gives for some texts and
pairs, cut to `MAX_LENGTH`: the ids, the logits and the mean of the tokens' vectors.
"""

# It runs beside transformers, with other libraries than those that mypy finds here.
# mypy: ignore-errors

from __future__ import annotations

import json
import shutil
import string
from pathlib import Path

import torch
import transformers
from tokenizers import pre_tokenizers

FOLDER = Path(__file__).parents[1] / "tests/tasks/text/tiny"
MAX_LENGTH = 25
WORDS = ["the", "cat", "dog", "good", "bad", "film", "is"]
LONG = "the cat is good and the dog is bad " * 3
TEXTS = [["The cat"], ["Grüße, 日本!"], [LONG], ["the film", "is bad"], [LONG, "dog"], [LONG, LONG]]
TEXTS += [["a cat", LONG], [LONG + "too", LONG]]
SIZES = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 3, "layer_norm_eps": 1e-2}
CONFIGS = {
    "bert": {**SIZES, "max_position_embeddings": MAX_LENGTH},
    "distilbert": {"dim": 12, "hidden_dim": 10, "n_layers": 2, "n_heads": 3}
    | {"max_position_embeddings": MAX_LENGTH},
    "roberta": {**SIZES, "max_position_embeddings": MAX_LENGTH + 2, "type_vocab_size": 1},
    "xlm-roberta": {**SIZES, "max_position_embeddings": MAX_LENGTH + 2, "type_vocab_size": 1},
}


def Tokenizer(name: str):
    letters, marks = string.ascii_lowercase, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if name == "xlm-roberta":
        pieces = [*marks, "▁", *letters, *(f"▁{word}" for word in WORDS)]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if name == "roberta":
        merges = [("t", "h"), ("th", "e"), ("a", "t"), ("Ġ", "c"), ("Ġc", "at")]
        pieces = [*marks, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        return transformers.RobertaTokenizer(vocab=Numbered(pieces), merges=merges)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *WORDS]
    vocab = Numbered([*pieces, *(f"##{letter}" for letter in letters)])
    kind = transformers.BertTokenizer if name == "bert" else transformers.DistilBertTokenizer
    return kind(vocab=vocab)


def Numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(pieces)}


def Record(name: str, folder: Path) -> None:
    tokenizer = Tokenizer(name)
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer.json"
    if name == "distilbert":  # As in many older models.
        path.unlink()
        vocab = tokenizer.get_vocab()
        (folder / "vocab.txt").write_text("\n".join(sorted(vocab, key=vocab.get)) + "\n")
    else:
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), "utf-8")
    classes = dict(enumerate(["NO", "MAYBE", "YES"]))
    config = transformers.AutoConfig.for_model(
        name, vocab_size=len(tokenizer), id2label=classes, **CONFIGS[name]
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        weight.normal_(float(weight.ndim == 1 and key.endswith("weight")), 0.3)
    model.save_pretrained(folder)

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), []
    for texts in TEXTS:
        texts = [text.strip() for text in texts]
        batch = tokenizer(*texts, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        outputs = model(**batch, output_hidden_states=True)
        row = {"texts": texts, "ids": batch["input_ids"][0].tolist()}
        row["logits"] = outputs.logits[0].tolist()
        rows.append(row | {"mean": outputs.hidden_states[-1][0].mean(0).tolist()})
    (folder / "expected.json").write_text(json.dumps(rows, ensure_ascii=False), "utf-8")


def main() -> None:
    torch.set_grad_enabled(False)
    for name in CONFIGS:
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        Record(name, FOLDER / name)


if __name__ == "__main__":
    main()
