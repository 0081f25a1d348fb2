"""What the Flax and Equinox spatial transformers share: from a network's features to a warped image."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    RECORDER,
    Array,
    ModelWarning,
    Tensor,
    divided,
    ints,
    is_symbolic,
    namespace,
    one_of,
    require,
)
from jaxonnx._kernels.sampler import AnyPadding
from jaxonnx.spatial._coordinates import (
    FULL_PRECISION,
    as_coordinates,
    exact_matmul,
    extents,
    grid_shape,
    pixel_centres,
    with_exact_quarter_turns,
)
from jaxonnx.spatial._flows import integrate_velocity, resize_flow
from jaxonnx.spatial._grids import perspective_grid
from jaxonnx.spatial._matrices import affine_matrix, homogeneous
from jaxonnx.spatial._mistakes import DEFAULT_MODE, require_no_labels, require_spacing
from jaxonnx.spatial._sampling import paddings_of, sample
from jaxonnx.spatial._splines import bspline_grid, thin_plate_grid

Transform = Literal[
    "rigid", "similarity", "affine", "perspective", "thin_plate", "bspline", "flow", "velocity"
]
_LINEAR, _DENSE = get_args(Transform)[:4], get_args(Transform)[-2:]
SmoothMode = Literal["linear", "cubic", "spline"]  # "nearest" would pass no gradient to the network
# A thin-plate spline inverts a matrix with a row for each control.
_MOST_CONTROLS = {"thin_plate": 2**14, "bspline": 2**24}


@dataclass(frozen=True)
class Transformer:
    """A spatial transformer's settings.

    A linear head turns features into offsets from the identity. They are measured in half widths of
    the image, so that one learning rate suits every transform and size. Only a flow or a velocity is in
    the pixels of its features, since each of its offsets moves one pixel and not the whole picture.
    """

    transform: Transform
    rank: int
    control_points: int | Sequence[int]
    output_shape: Sequence[int] | None
    mode: SmoothMode | None  # None is "linear" by default, not by choice
    padding_mode: AnyPadding | Sequence[AnyPadding]
    antialias: bool
    channels_last: bool
    spacing: float | Sequence[float] | None = None
    input_spacing: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        one_of(self.transform, "transform", get_args(Transform))
        one_of(self.rank, "rank", (2, 3))
        if self.mode is DEFAULT_MODE:
            object.__setattr__(self, "mode", None)
        if self.mode is not None:
            one_of(self.mode, "mode", get_args(SmoothMode))
        for name in ("spacing", "input_spacing"):
            if (spacing := getattr(self, name)) is not None:
                require_spacing(spacing, name)
                expected = f"one number, or {self.rank}: one for each axis"
                require(np.shape(spacing) in ((), (self.rank,)), f"{name}={spacing!r:.80}", expected)
                object.__setattr__(self, name, tuple(np.full(self.rank, spacing, float).tolist()))
        paddings = paddings_of(self.padding_mode, self.rank, get_args(AnyPadding))
        if not isinstance(self.padding_mode, str):
            object.__setattr__(self, "padding_mode", paddings)
        if not isinstance(self.control_points, int):
            object.__setattr__(self, "control_points", ints(self.control_points, "control_points"))
        least, most = 4 if self.transform == "bspline" else 2, _MOST_CONTROLS.get(self.transform, math.inf)
        found = f"control_points={self.control_points}"
        require(len(self._lattice) == self.rank, found, f"one number, or {self.rank}: one for each axis")
        require(min(self._lattice) >= least, found, f"{least} or more")
        require(math.prod(self._lattice) <= most, f"{found} on {self.rank} axes", f"at most {most} in all")
        if self.output_shape is not None:
            shape = grid_shape(self.output_shape)
            fits = len(shape) == self.rank and 0 not in shape
            require(fits, f"output_shape={shape}", f"{self.rank} positive sizes, for rank={self.rank}")
            object.__setattr__(self, "output_shape", shape)  # hashable, as jit needs

    @property
    def _lattice(self) -> tuple[int, ...]:
        counts = self.control_points
        return (counts,) * self.rank if isinstance(counts, int) else tuple(counts)

    def initial_head(self, features: int) -> tuple[Array, Array]:
        """A weight and a bias of zeros, which give the identity whatever the features are."""
        rank, affine = self.rank, self.rank * (self.rank + 1)
        counts = {"rigid": affine // 2, "similarity": affine // 2 + 1, "affine": affine}
        counts |= {"perspective": affine + rank, "flow": rank, "velocity": rank}
        count = counts.get(self.transform, math.prod(self._lattice) * rank)
        return jnp.zeros((features, count), np.float32), jnp.zeros(count, np.float32)

    def seen(self, x: Array, fixed: Sequence[Array], batch_axes: int) -> Array:
        """What the localisation network gets: the moving image, and any fixed ones as further channels."""
        if (
            self.channels_last
            and x.ndim == batch_axes + self.rank + 1
            and _looks_channels_first(x.shape[batch_axes:])
        ):
            hint = f"an input of shape {x.shape} is read with its channels last. If they are first, pass"
            warnings.warn(f"{hint} channels_last=False", ModelWarning, stacklevel=3)
        if not fixed:
            return x
        axis, shapes = x.ndim - 1 if self.channels_last else batch_axes, [y.shape for y in (x, *fixed)]
        fits = len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1
        require(fits, f"images of shapes {shapes}", "ones that differ only in their channels")
        return jnp.concatenate([x, *fixed], axis)

    def grid(self, x: Array, features: Array, weight: Array, bias: Array) -> Array:
        """Where to read each of the images `x`, in their pixels."""
        offsets, (source, shape) = self._offsets(x, features, weight, bias), self._shapes(x)
        if RECORDER.value and self.transform == "affine" and not self._has_spacing:
            return RECORDER.value.affine_points(offsets, source, shape)
        step, first_pixel = self._placement(x, offsets.dtype)
        return self._output_grid(offsets, shape) * step + first_pixel

    def flow(self, x: Array, features: Array, weight: Array, bias: Array) -> Array:
        """`grid`, less each output pixel's own position."""
        grid = self.grid(x, features, weight, bias)
        return grid - pixel_centres(grid.shape[1:-1], grid.dtype)

    def matrix(self, x: Array, features: Array, weight: Array, bias: Array) -> Array:
        """The matrices whose `perspective_grid` is `grid`."""
        found = f"transform={self.transform!r}, which has no matrix"
        require(self.transform in _LINEAR, found, f"one of {', '.join(_LINEAR)}. Use `grid`")
        offsets = self._offsets(x, features, weight, bias)
        step, first_pixel = self._placement(x, offsets.dtype)
        placing = homogeneous(jnp.diag(step)[None], jnp.asarray(first_pixel)[None])
        return exact_matmul(placing, self._output_matrix(offsets, self._shapes(x)[1]))

    @property
    def _has_spacing(self) -> bool:
        return self.spacing is not None or self.input_spacing is not None

    def _shapes(self, x: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The spatial shapes of the input and the output."""
        source = x.shape[1:-1] if self.channels_last else x.shape[2:]
        return source, tuple(self.output_shape or source)

    def _pixel_sizes(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Those of the input and the output, ordered (x, y, z)."""
        output = np.full(self.rank, self.spacing or 1, dtype)
        return np.full(self.rank, self.input_spacing or output, dtype)[::-1], output[::-1]

    def _placement(self, x: Array, dtype: np.dtype) -> tuple[Tensor, Tensor]:
        """Where the output lies before it moves, in input pixels: the size of a pixel, and the first one."""
        source, shape = (extents(sizes, dtype) for sizes in self._shapes(x))
        if not self._has_spacing:  # it covers the input
            step = _ratio(source, shape)
            return step, (step - 1) / 2
        old, new = self._pixel_sizes(dtype)
        return new / old, (source - 1) / 2 - new / old * (shape - 1) / 2

    def _offsets(self, x: Array, features: Array, weight: Array, bias: Array) -> Array:
        """What the head makes of the features."""
        require(x.ndim == self.rank + 2, f"a batch of shape {x.shape}", f"{self.rank} spatial axes")
        found, expected = f"localisation features of shape {features.shape}", (x.shape[0], len(weight))
        if self.transform in _DENSE:
            require(
                features.ndim == x.ndim, found, f"a map with {self.rank} spatial axes, for a {self.transform}"
            )
            features = features if self.channels_last else jnp.moveaxis(features, 1, -1)
            require((features.shape[0], features.shape[-1]) == expected, found, f"{len(weight)} channels")
        else:
            require(features.shape == expected, found, f"{expected}")
        features, weight, bias = as_coordinates(features, weight, bias)
        return exact_matmul(features, weight) + bias

    def resample(self, x: Array, grid: Array) -> Array:
        """The images `x`, read at `grid`."""
        if self.mode is None:
            remedy = 'For labels, call spatial.sample(labels, layer.grid(x), mode="nearest")'
            require_no_labels(x.dtype, f'mode="linear" for intensities. {remedy}')
        source, shape = self._shapes(x)
        # The steps between neighbouring points say how much to average, and a single row has none.
        has_single_row = any(new == 1 and old != 1 for old, new in zip(source, shape))
        require(
            not (self.antialias and has_single_row),
            f"output_shape={shape}",
            "sizes of 2 or more, to antialias",
        )
        return sample(
            x,
            grid,
            mode=self.mode or "linear",
            padding_mode=self.padding_mode,
            antialias=self.antialias,
            channels_last=self.channels_last,
        )

    def _output_grid(self, offsets: Array, shape: tuple[int, ...]) -> Array:
        if self.transform in _LINEAR:
            return perspective_grid(self._output_matrix(offsets, shape), shape=shape)
        if self.transform in _DENSE:
            flow = offsets if offsets.shape[1:-1] == shape else resize_flow(offsets, shape=shape)
            flow = integrate_velocity(flow) if self.transform == "velocity" else flow
            return pixel_centres(shape, flow.dtype) + flow
        rank, batch, half = self.rank, offsets.shape[0], extents(shape, offsets.dtype) / 2
        if self.transform == "bspline":
            return bspline_grid(offsets.reshape(batch, *self._lattice, rank) * half, shape=shape)
        lines = (np.linspace(0, 2, count, dtype=half.dtype) for count in self._lattice[::-1])
        controls = np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, rank) * half - 0.5
        targets = controls + offsets.reshape(batch, len(controls), rank) * half
        return thin_plate_grid(controls, targets, shape=shape)

    def _output_matrix(self, offsets: Array, shape: tuple[int, ...]) -> Array:
        rank, batch, half = self.rank, offsets.shape[0], extents(shape, offsets.dtype) / 2
        if self.transform in ("rigid", "similarity"):
            shift, turn, growth = jnp.split(offsets, [rank, rank * (rank + 1) // 2], axis=1)
            scale = jnp.exp(growth) if self.transform == "similarity" else 1.0
            turn, shift = turn[:, 0] if rank == 2 else turn, shift * (half * self._pixel_sizes(half.dtype)[1])
            return affine_matrix(turn, scale, None, shift, spacing=self.spacing, shape=shape)

        # tanh bounds the last row, so that no pixel's divisor can reach 0.
        affine, tilt = jnp.split(offsets, [rank * (rank + 1)], axis=1)
        entries = jnp.concatenate([affine, jnp.tanh(tilt) / rank], axis=1)
        entries = jnp.pad(entries, [(0, 0), (0, (rank + 1) ** 2 - entries.shape[1])])
        rounding = jnp.abs(entries).max(axis=1) * float(jnp.finfo(half.dtype).eps)
        change = with_exact_quarter_turns(entries.reshape(batch, rank + 1, rank + 1), rounding)
        # From half widths about the middle to pixels. In two steps, so that a square image adds no rounding.
        xp, identity = namespace(half), np.eye(rank + 1, dtype=half.dtype)
        units = xp.append(half, half.dtype.type(1))
        change = change * _ratio(units[:, None], units[None])[None]
        shift = xp.pad((half - 0.5)[:, None], [(0, 1), (rank, 0)])
        from_middle, to_middle = identity + shift, identity - shift
        change = jnp.einsum("ij,njk,kl->nil", from_middle, change, to_middle, precision=FULL_PRECISION)
        return jnp.eye(rank + 1, dtype=half.dtype) + change


def _looks_channels_first(shape: tuple[int, ...]) -> bool:
    return not is_symbolic(shape) and shape[0] in (1, 3) and min(shape[1:]) >= 8


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, which is exactly 1 for equal lengths, on the host or not."""
    return a / b if namespace(a, b) is np else divided(a, b)
