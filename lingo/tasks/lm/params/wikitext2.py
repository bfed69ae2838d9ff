"""Models of the words of WikiText-2."""

from __future__ import annotations

from lingo import model_registry
from lingo.core.base.initializers import WeightInit
from lingo.core.layers.recurrent.lstm import LSTMCellSimple
from lingo.core.layers.softmax import SimpleFullSoftmax
from lingo.core.model import optimizer
from lingo.tasks.lm import recipes
from lingo.tasks.lm.corpus_input import WikiText2Input
from lingo.tasks.lm.layers import RnnLm
from lingo.tasks.lm.model import LanguageModel


@model_registry.RegisterSingleTaskModel
class Lstm(recipes.CorpusModelParams):
    """One LSTM layer on the words of WikiText-2, with a tied and sampled softmax."""

    STEPS = 3000
    WIDTH = 128

    def Train(self) -> WikiText2Input.Params:
        return WikiText2Input.Params(batch_size=32, length=64)

    def Dev(self) -> WikiText2Input.Params:
        # The state starts afresh in each window, which costs less in a long one.
        return WikiText2Input.Params(split="dev", batch_size=2, length=512)

    def Test(self) -> WikiText2Input.Params:
        return self.Dev().Set(split="test")

    def Task(self) -> LanguageModel.Params:
        lm = RnnLm.Params(vocab_size=33279, emb=None, embedding_dropout_keep_prob=0.9)
        lm.rnns.cell_tpl = LSTMCellSimple.Params(
            num_input_nodes=self.WIDTH,
            num_hidden_nodes=2 * self.WIDTH,
            num_output_nodes=self.WIDTH,
            forget_gate_bias=1.0,
        )
        lm.rnns.dropout.keep_prob = 0.9
        lm.softmax = SimpleFullSoftmax.Params(
            use_num_classes_major_weight=True, num_sampled=1024, params_init=WeightInit.Uniform(0.1)
        )
        p = recipes.Task(lm, self.STEPS, warmup_steps=50)
        p.decode.max_steps = 60
        p.train.optimizer = optimizer.Muon.Params(beta2=0.99, weight_decay=0.1)
        p.train.learning_rate = 8e-3
        p.eval.samples_per_summary = 32
        return p
