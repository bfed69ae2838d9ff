"""A network with pathways at several resolutions, after DeepMedic (Kamnitsas et al., 2017)."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from lingo.core.layers import spatial
from lingo.core.params import ParamsError, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.volume import layers
from lingo.tasks.volume.layers import BaseNetwork, ConvBlock

__all__ = ["DeepMedic"]


class DeepMedic(BaseNetwork):
    """Pathways that see the image ever more coarsely, and so further, joined voxel by voxel.

    No convolution is padded, so a voxel's logits never depend on how near a patch's edge it lies. A
    convolution that keeps the number of channels is residual. The feature maps are
    `path_<pathway>_<layer>` and `joint_<layer>`.
    """

    class Params(BaseNetwork.Params):
        factors: list[Size] = [1, 2, 4]
        """How many voxels, along each axis, are averaged into one for each pathway."""
        dims: list[list[Size]] = [[16, 16, 32], [16, 32, 32, 32, 48], [32, 32, 48, 48, 64]]
        """For each pathway, the channels of each of its 3x3x3 convolutions."""
        joint_dims: list[Size] = [64, 32]
        """The channels of the 1x1x1 convolutions that join them."""
        block_tpl: ConvBlock.Params = ConvBlock.Params()
        """Each convolution, with its normalisation and activation."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if not p.dims or len(p.dims) != len(p.factors) or not all(p.dims):
            raise ParamsError(f"dims needs a list of channels for each of the factors {p.factors}.")

        def Chain(name: str, input_dim: int, dims: list[int], window: int) -> None:
            block = p.block_tpl.Copy().Set(window=window, padded=False)
            pairs = zip([input_dim, *dims], dims, strict=False)
            self.CreateChildren(
                name, [block.Copy().Set(input_dim=a, output_dim=b) for a, b in pairs]
            )

        for number, dims in enumerate(p.dims):
            Chain(f"path_{number}", p.input_dim, dims, 3)
        joined = sum(dims[-1] for dims in p.dims)
        Chain("joint", joined, p.joint_dims, 1)
        self.CreateChild("head", layers.Projection([joined, *p.joint_dims][-1], p.output_dim))

    @classmethod
    def Margin(cls, p: Any) -> int:
        return int(
            max((f * len(dims) for f, dims in zip(p.factors, p.dims, strict=False)), default=0)
        )

    @classmethod
    def Multiples(cls, p: Any) -> tuple[int, ...]:
        return (math.lcm(*p.factors),) * 3

    @property
    def map_dims(self) -> dict[str, int]:
        p = self.params
        chains = {f"path_{n}": dims for n, dims in enumerate(p.dims)} | {"joint": p.joint_dims}
        return {f"{name}_{n}": dim for name in chains for n, dim in enumerate(chains[name])}

    def FProp(self, theta: NestedMap, image: tf.Tensor) -> NestedMap:
        p, children, maps, ends = self.params, self.children, NestedMap(), []
        image = self.CheckInput(image, "image", ["batch", "x", "y", "z", "input_dim"])
        for number, (factor, dims) in enumerate(zip(p.factors, p.dims, strict=True)):
            name, x = f"path_{number}", layers.Trim(image, self.Margin(p) - factor * len(dims))
            if factor > 1:
                pooled = tf.nn.avg_pool3d(spatial.ToKernelDtype(x), factor, factor, "VALID")
                x = tf.cast(pooled, x.dtype)
            for index, block in enumerate(children[name]):
                y = block.FProp(theta[name][index], x)
                x = y + layers.Trim(x, 1) if y.shape[-1] == x.shape[-1] else y
                maps[f"{name}_{index}"] = layers.Trim(x, len(dims) - 1 - index)
            ends.append(layers.Enlarge(x, [factor] * 3))
        x = tf.concat(ends, axis=-1)
        for index, block in enumerate(self.joint):
            x = maps[f"joint_{index}"] = block.FProp(theta.joint[index], x)
        return NestedMap(logits=self.head.FProp(theta.head, x), maps=maps)
