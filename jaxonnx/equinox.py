"""Layers for Equinox."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax

from jaxonnx._convert.program import Program
from jaxonnx._convert.run import unshared
from jaxonnx._core import require
from jaxonnx._kernels.sampler import AnyPadding
from jaxonnx.model import Model, norms_chosen
from jaxonnx.spatial._transformer import DEFAULT_MODE, SmoothMode, Transform, Transformer

__all__ = ["OnnxModule", "SpatialTransformer"]


class SpatialTransformer(eqx.Module):
    """Warps an image by a transform that a network predicts from it. It starts as the identity.

    Like Equinox's own layers it takes one example, (C, *spatial); `jax.vmap` it over a batch.

    Args:
        localisation: Maps the image to (features,). A linear head of zeros is added to it.
        features: The length of its output.
        transform: "rigid", "similarity", "affine", "perspective", "thin_plate", "bspline", "flow" or
            "velocity", which is integrated into a flow so that it does not fold. For the last two the network
            gives a map of any size, with `features` channels, laid out as the image is.
        rank: 2 for images, 3 for volumes.
        control_points: How many a spline has along each axis: one number, or one for each in array order.
        output_shape: The result's spatial shape; by default the input's.
        spacing, input_spacing: The size of an output and an input pixel along each axis, as for
            `spatial.affine_grid`. "rigid" and "similarity" then keep shapes in those units.
        mode, padding_mode, antialias, channels_last: As for `spatial.sample`.
    """

    localisation: Callable[..., jax.Array]
    weight: jax.Array
    bias: jax.Array
    _transformer: Transformer = eqx.field(static=True)

    def __init__(
        self,
        localisation: Callable[..., jax.Array],
        features: int,
        *,
        transform: Transform = "affine",
        rank: int = 2,
        control_points: int | Sequence[int] = 4,
        output_shape: Sequence[int] | None = None,
        spacing: float | Sequence[float] | None = None,
        input_spacing: float | Sequence[float] | None = None,
        mode: SmoothMode = DEFAULT_MODE,
        padding_mode: AnyPadding | Sequence[AnyPadding] = "zeros",
        antialias: bool = False,
        channels_last: bool = False,
    ) -> None:
        settings = (transform, rank, control_points, output_shape, mode, padding_mode, antialias)
        self._transformer = Transformer(*settings, channels_last, spacing, input_spacing)
        self.weight, self.bias = self._transformer.initial_head(features)
        self.localisation = localisation

    def grid(self, x: jax.Array, *fixed: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Where the layer reads `x`: (*output_shape, rank), in pixels."""
        return self._transformer.grid(x[None], self._features(x, fixed, key), self.weight, self.bias)[0]

    def flow(self, x: jax.Array, *fixed: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """`grid` less each pixel's own position. With a batch axis, `spatial.warp` and the losses take it."""
        return self._transformer.flow(x[None], self._features(x, fixed, key), self.weight, self.bias)[0]

    def matrix(self, x: jax.Array, *fixed: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The predicted (rank + 1, rank + 1), from output to input pixels. Splines and flows have none."""
        return self._transformer.matrix(x[None], self._features(x, fixed, key), self.weight, self.bias)[0]

    def __call__(self, x: jax.Array, *fixed: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The warped `x`. The localisation network gets `fixed` images as further channels, and any `key`."""
        return self._transformer.resample(x[None], self.grid(x, *fixed, key=key)[None])[0]

    def _features(self, x: jax.Array, fixed: Sequence[jax.Array], key: jax.Array | None) -> jax.Array:
        seen = self._transformer.seen(x, fixed, batch_axes=0)
        return (self.localisation(seen) if key is None else self.localisation(seen, key=key))[None]


class OnnxModule(eqx.nn.StatefulLayer):
    """An imported model whose only array leaves are its parameters. Inputs have the file's shapes.

    Buffers live in an `eqx.nn.State`, so build a model that has any with `eqx.nn.make_with_state`.
    It starts in inference mode, which is `model.for_inference()`. After
    `eqx.nn.inference_mode(module, False)`, calls update running statistics and Dropout drops.

    Args:
        model: What `jaxonnx.load` returned.
        batch_statistics, axis_name: As for `Model.apply_training`. A call may give its own.
    """

    params: dict[str, jax.Array]
    inference: bool
    _buffers: eqx.nn.StateIndex | None
    _program: Program = eqx.field(static=True)
    batch_statistics: bool | Sequence[str] | None = eqx.field(static=True, default=None)
    axis_name: Hashable = eqx.field(static=True, default=None)

    def __init__(
        self,
        model: Model,
        *,
        batch_statistics: bool | Sequence[str] | None = None,
        axis_name: Hashable = None,
    ) -> None:
        self.batch_statistics, self.axis_name = norms_chosen(batch_statistics), axis_name
        self.params = unshared(model.params)
        self.inference = True
        self._buffers = eqx.nn.StateIndex(unshared(model.buffers)) if model.buffers else None
        self._program = model._program

    def is_stateful(self) -> bool:
        """Whether the model has buffers, and so needs a state."""
        return self._buffers is not None

    def __call__(
        self,
        *inputs: Any,
        state: eqx.nn.State | None = None,
        key: jax.Array | None = None,
        batch_statistics: bool | Sequence[str] | None = None,
        axis_name: Hashable = None,
    ) -> Any:
        """The model's outputs or, given a `state`, `(outputs, new_state)`. Training needs a `key`."""
        model = self.to_model(state)
        if self.inference:
            outputs = model.for_inference().apply(model.params, *inputs, key=key)
        else:
            require(key is not None, "no key", "a new key for each call in training mode")
            outputs, buffers = model.apply_training(
                model.params,
                model.buffers,
                *inputs,
                key=key,
                batch_statistics=self.batch_statistics if batch_statistics is None else batch_statistics,
                axis_name=self.axis_name if axis_name is None else axis_name,
            )
            if state is not None and self._buffers is not None:
                state = state.set(self._buffers, buffers)
        return outputs if state is None else (outputs, state)

    def to_model(self, state: eqx.nn.State | None = None) -> Model:
        """The model with this module's present weights, to `save` or `run`."""
        require(
            state is not None or self._buffers is None,
            "no state for a model that has buffers",
            "state=..., from `module, state = eqx.nn.make_with_state(YourModule)(...)`",
        )
        buffers = {} if state is None or self._buffers is None else state.get(self._buffers)
        return Model(dict(self.params), buffers, self._program)
