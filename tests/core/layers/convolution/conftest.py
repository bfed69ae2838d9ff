"""NumPy references for convolution, which loop over taps and output positions."""

import numpy as np
import pytest


def _Convolve(x, w, strides, dilations, padding):
    """`[batch, *sizes, in]` by `[*window, in, out]`."""
    window = w.shape[:-2]
    out_sizes, starts = [], []
    for axis, (n, k, s, d) in enumerate(
        zip(x.shape[1:-1], window, strides, dilations, strict=True)
    ):
        span = (k - 1) * d + 1
        out_sizes.append((n - span) // s + 1 if padding == "VALID" else -(-n // s))
        same = max((out_sizes[-1] - 1) * s + span - n, 0) // 2
        starts.append(
            0 if padding == "VALID" else span - 1 if (padding, axis) == ("CAUSAL", 0) else same
        )
    y = np.zeros([len(x), *out_sizes, w.shape[-1]])
    for out in np.ndindex(*out_sizes):
        for tap in np.ndindex(*window):
            at = np.multiply(out, strides) + np.multiply(tap, dilations) - starts
            if (at >= 0).all() and (at < x.shape[1:-1]).all():
                y[:, *out] += x[:, *at] @ w[tap]
    return y


@pytest.fixture
def convolve():
    def Convolve(x, w, strides, dilations, padding, depthwise=False):
        if not depthwise:
            return _Convolve(x, w, strides, dilations, padding)
        alone = [(x[..., [c]], w[..., [c], :]) for c in range(x.shape[-1])]
        return np.concatenate([_Convolve(*a, strides, dilations, padding) for a in alone], -1)

    return Convolve
