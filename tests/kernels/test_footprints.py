"""A NaN or infinity reaches only its footprint, in ConvTranspose and in Conv's image gradient."""

import functools

import jax
import numpy as np
import pytest

from jaxonnx import ops
from tests.support import assert_close, normal

# x, filters, group, strides, dilations
STAMPS = {
    "uneven tiles": ((2, 5, 4, 5), (5, 3, 5, 5), 1, (2, 3), (1, 1)),
    "even tiles": ((2, 3, 4, 5), (3, 6, 4, 4), 1, (2, 2), (1, 1)),
    "spread out": ((2, 3, 4, 5), (3, 8, 3, 3), 1, (2, 2), (1, 2)),
    "stride 1": ((2, 3, 4, 5), (3, 8, 3, 3), 1, (1, 1), (1, 1)),
    "few taps": ((2, 3, 4, 5), (3, 2, 3, 3), 1, (2, 2), (1, 1)),
    "depthwise": ((2, 3, 4, 5), (3, 1, 3, 2), 3, (2, 3), (2, 1)),
    "long and depthwise": ((2, 2, 5), (2, 1, 70), 2, (3,), (1,)),
    "groups": ((2, 4, 4, 5), (4, 8, 3, 3), 2, (2, 1), (1, 1)),
    "narrow groups": ((2, 4, 4, 5), (4, 3, 3, 3), 2, (1, 1), (1, 1)),
    "wide groups": ((2, 4, 4, 5), (4, 33, 3, 3), 2, (2, 1), (1, 1)),
    "volume": ((2, 2, 3, 3, 4), (2, 5, 2, 3, 3), 1, (2, 2, 1), (1, 1, 1)),
}


def scattered_by_hand(x, w, group, strides, dilations):
    spans = (np.array(w.shape[2:]) - 1) * dilations + 1
    y = np.zeros((len(x), group, w.shape[1], *((np.array(x.shape[2:]) - 1) * strides + spans)))
    for n, channel, *pixel in np.ndindex(x.shape):
        footprint = (slice(i * s, i * s + k, d) for i, s, k, d in zip(pixel, strides, spans, dilations))
        with np.errstate(invalid="ignore"):
            y[(n, channel * group // len(w), ..., *footprint)] += x[(n, channel, *pixel)] * w[channel]
    return y.reshape(len(x), -1, *y.shape[3:])


def spoiled(values, bad):
    result = values.copy()
    result.flat[values.size // 3 + 1] = bad
    return result


@pytest.mark.sweep_except(4)
@pytest.mark.parametrize("kind", STAMPS)
def test_bad_values_stay_within_their_footprints(kind):
    image, filters, group, strides, dilations = STAMPS[kind]
    x, w, rank = normal(*image), normal(*filters), len(strides)
    options = {"group": group, "strides": strides, "dilations": dilations, "pads": [1] * rank + [0] * rank}

    @jax.jit
    def both(x, w):
        y = ops.conv_transpose(x, w, **options)
        return y, jax.vjp(lambda y: ops.conv(y, w, **options), y)[1](x)[0]

    for bad in (1, np.nan, np.inf):
        for operands in [(spoiled(x, bad), w), (x, spoiled(w, bad))]:
            expected = scattered_by_hand(*operands, group, strides, dilations)[
                (..., *[slice(1, None)] * rank)
            ]
            assert_close(both(*operands), [expected] * 2, 1e-4, 1e-4)


def test_one_bad_filter_of_a_vmap_leaves_the_others_alone():
    image, filters, *geometry = STAMPS["uneven tiles"]
    x, many = normal(*image), spoiled(normal(3, *filters), np.inf)
    y = jax.vmap(functools.partial(ops.conv_transpose, x, strides=geometry[1]))(many)
    assert_close(y, [scattered_by_hand(x, w, *geometry) for w in many], 1e-4, 1e-4)
