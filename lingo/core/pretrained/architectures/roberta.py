"""RoBERTa (Liu et al., 2019) and XLM-R (Conneau et al., 2020)."""

from __future__ import annotations

from typing import Any

from lingo.core.pretrained.architecture import Register
from lingo.core.pretrained.architectures import bert
from lingo.core.pretrained.config import Config


@Register
class Roberta(bert.Bert):
    """BERT, with positions that start after the padding's id, and other names in its head."""

    MODEL_TYPE = "roberta"
    CLASSES = bert.ClassesOf("Roberta")
    DEFAULTS = {**bert.Bert.DEFAULTS, "vocab_size": 50265, "pad_token_id": 1}
    PREFIX = "roberta."
    NOT_WEIGHTS = (
        r"^(lm_head|qa_outputs|(roberta\.)?pooler)\.|^classifier\.(weight|bias)$"
        r"|\.(position|token_type)_ids$"
    )
    POOLER = "classifier.dense"
    HEAD = "classifier.out_proj"

    def Configure(self, config: Config, p: Any) -> None:
        super().Configure(config, p)
        pad_id = config.Get("pad_token_id")
        if type(pad_id) is not int or not 0 <= pad_id < p.num_positions - 1:
            config.Refuse("pad_token_id", "must be an id that some positions come after")
        p.first_position = pad_id + 1


@Register
class XlmRoberta(Roberta):
    """The same network, with a vocabulary for a hundred languages."""

    MODEL_TYPE = "xlm-roberta"
    CLASSES = bert.ClassesOf("XLMRoberta")
    DEFAULTS = {**Roberta.DEFAULTS, "vocab_size": 30522}
