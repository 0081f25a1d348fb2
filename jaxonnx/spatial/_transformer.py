"""What the Flax and Equinox spatial transformers share: from a network's features to a warped image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import RECORDER, Array, Tensor, divided, namespace, one_of, require
from jaxonnx._kernels.sampler import Padding
from jaxonnx.spatial._coordinates import (
    FULL_PRECISION,
    as_coordinates,
    extents,
    grid_shape,
    with_exact_quarter_turns,
)
from jaxonnx.spatial._grids import bspline_grid, perspective_grid, thin_plate_grid
from jaxonnx.spatial._sampling import sample

Transform = Literal["affine", "perspective", "thin_plate", "bspline"]
SmoothMode = Literal["linear", "cubic"]  # "nearest" would pass no gradient to the network
# A thin-plate spline inverts a matrix with a row for each control.
_MOST_CONTROLS = {"thin_plate": 2**14, "bspline": 2**24}


@dataclass(frozen=True)
class Transformer:
    """A spatial transformer's settings.

    A linear head turns features into offsets from the identity. They are measured in half widths of
    the image, so that one learning rate suits every transform and size.
    """

    transform: Transform
    rank: int
    control_points: int
    output_shape: Sequence[int] | None
    mode: SmoothMode
    padding_mode: Padding
    antialias: bool
    channels_last: bool

    def __post_init__(self) -> None:
        one_of(self.transform, "transform", get_args(Transform))
        one_of(self.rank, "rank", (2, 3))
        one_of(self.mode, "mode", get_args(SmoothMode))
        one_of(self.padding_mode, "padding_mode", get_args(Padding))
        least = 4 if self.transform == "bspline" else 2
        require(self.control_points >= least, f"control_points={self.control_points}", f"{least} or more")
        if most := _MOST_CONTROLS.get(self.transform):
            found = f"control_points={self.control_points} on each of {self.rank} axes"
            require(self.control_points**self.rank <= most, found, f"at most {most} in all")
        if self.output_shape is not None:
            shape = grid_shape(self.output_shape)
            fits = len(shape) == self.rank and 0 not in shape
            require(fits, f"output_shape={shape}", f"{self.rank} positive sizes, for rank={self.rank}")
            object.__setattr__(self, "output_shape", shape)  # hashable, as jit needs

    def initial_head(self, features: int) -> tuple[Array, Array]:
        """A weight and a bias of zeros, which give the identity whatever the features are."""
        affine = self.rank * (self.rank + 1)
        counts = {"affine": affine, "perspective": affine + self.rank}
        count = counts.get(self.transform, self.control_points**self.rank * self.rank)
        return jnp.zeros((features, count), np.float32), jnp.zeros(count, np.float32)

    def grid(self, x: Array, features: Array, weight: Array, bias: Array) -> Array:
        """Where to read each of the images `x`, in their pixels."""
        require(x.ndim == self.rank + 2, f"a batch of shape {x.shape}", f"{self.rank} spatial axes")
        expected = (x.shape[0], len(weight))
        require(features.shape == expected, f"localisation features of shape {features.shape}", f"{expected}")
        features, weight, bias = as_coordinates(features, weight, bias)
        offsets = jnp.matmul(features, weight, precision=FULL_PRECISION) + bias
        source = x.shape[1:-1] if self.channels_last else x.shape[2:]
        shape = tuple(self.output_shape or source)
        if RECORDER.value and self.transform == "affine":
            return RECORDER.value.affine_points(offsets, source, shape)
        ratio = _ratio(extents(source, offsets.dtype), extents(shape, offsets.dtype))
        return self._output_grid(offsets, shape) * ratio + (ratio - 1) / 2

    def resample(self, x: Array, grid: Array) -> Array:
        return sample(
            x,
            grid,
            mode=self.mode,
            padding_mode=self.padding_mode,
            antialias=self.antialias,
            channels_last=self.channels_last,
        )

    def _output_grid(self, offsets: Array, shape: tuple[int, ...]) -> Array:
        rank, batch, count = self.rank, offsets.shape[0], self.control_points
        half = extents(shape, offsets.dtype) / 2
        if self.transform == "bspline":
            return bspline_grid(offsets.reshape(batch, *[count] * rank, rank) * half, shape=shape)
        if self.transform == "thin_plate":
            lattice = np.indices([count] * rank).reshape(rank, -1).T
            controls = np.linspace(0, 2, count, dtype=half.dtype)[lattice] * half - 0.5
            targets = controls + offsets.reshape(batch, len(controls), rank) * half
            return thin_plate_grid(controls, targets, shape=shape)

        # The last row is bounded, which keeps the horizon out of the picture.
        affine, tilt = jnp.split(offsets, [rank * (rank + 1)], axis=1)
        entries = jnp.concatenate([affine, jnp.tanh(tilt) / rank], axis=1)
        entries = jnp.pad(entries, [(0, 0), (0, (rank + 1) ** 2 - entries.shape[1])])
        rounding = jnp.abs(entries).max(axis=1) * float(jnp.finfo(half.dtype).eps)
        change = with_exact_quarter_turns(entries.reshape(batch, rank + 1, rank + 1), rounding)
        # Units and origin change separately, so that nothing is rounded between axes of one length.
        xp, identity = namespace(half), np.eye(rank + 1, dtype=half.dtype)
        units = xp.append(half, half.dtype.type(1))
        change = change * _ratio(units[:, None], units[None])[None]
        shift = xp.pad((half - 0.5)[:, None], [(0, 1), (rank, 0)])
        from_middle, to_middle = identity + shift, identity - shift
        change = jnp.einsum("ij,njk,kl->nil", from_middle, change, to_middle, precision=FULL_PRECISION)
        return perspective_grid(jnp.eye(rank + 1, dtype=half.dtype) + change, shape=shape)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, which is exactly 1 for equal lengths, on the host or not."""
    return a / b if namespace(a, b) is np else divided(a, b)
