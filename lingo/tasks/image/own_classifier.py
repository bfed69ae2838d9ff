"""A classifier whose classes have names."""

from __future__ import annotations

from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model import named_axes
from lingo.core.model.named_axes import NamedAxis
from lingo.core.params import ParamsError
from lingo.tasks.image.classifier import ModelV2
from lingo.tasks.image.own_input import PictureInput

__all__ = ["PictureClassifier"]


class PictureClassifier(ModelV2):
    """`ModelV2` on a `PictureInput`. Its results give the classes by name."""

    def __init__(self, params: ModelV2.Params) -> None:
        super().__init__(params)
        p = self.params
        self._names: list[str] = p.input.Get("class_names") if p.input else []
        if self._names and len(self._names) != p.softmax.num_classes:
            raise ParamsError(
                f"softmax.num_classes is {p.softmax.num_classes}, but input.class_names has "
                f"{len(self._names)}."
            )

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if isinstance(generator, PictureInput):
            generator.pixels  # noqa: B018  Reading it decodes every picture.

    def NamedAxes(self) -> list[NamedAxis]:
        return named_axes.Of(self.softmax, "classes", self._names) if self._names else []
