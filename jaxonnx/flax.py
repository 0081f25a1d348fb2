"""Layers for Flax NNX. They take batches, as Flax's own do."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from flax import nnx

from jaxonnx._convert.run import unshared
from jaxonnx._kernels.sampler import AnyPadding
from jaxonnx.model import Model, norms_chosen
from jaxonnx.spatial._transformer import DEFAULT_MODE, SmoothMode, Transform, Transformer

__all__ = ["OnnxModule", "SpatialTransformer"]


class SpatialTransformer(nnx.Module):
    """Warps each image by a transform that a network predicts from it. It starts as the identity.

    Args:
        localisation: Maps the images to (N, features). A linear head of zeros is added to it.
        features: The width of its output.
        transform: "rigid", "similarity", "affine", "perspective", "thin_plate", "bspline", "flow" or
            "velocity", which is integrated into a flow so that it does not fold. For the last two the network
            gives a map of any size, with `features` channels, laid out as the image is.
        rank: 2 for images, 3 for volumes.
        control_points: How many a spline has along each axis: one number, or one for each in array order.
        output_shape: The result's spatial shape; by default the input's.
        spacing, input_spacing: The size of an output and an input pixel along each axis, as for
            `spatial.affine_grid`. "rigid" and "similarity" then keep shapes in those units.
        mode, padding_mode, antialias, channels_last: As for `spatial.sample`. Channels come last
            by default, as elsewhere in Flax.
    """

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
        channels_last: bool = True,
    ) -> None:
        self.localisation = localisation
        settings = (transform, rank, control_points, output_shape, mode, padding_mode, antialias)
        self._transformer = Transformer(*settings, channels_last, spacing, input_spacing)
        self.weight, self.bias = map(nnx.Param, self._transformer.initial_head(features))

    def grid(self, x: jax.Array, *fixed: jax.Array, **keywords: Any) -> jax.Array:
        """Where the layer reads `x`: (N, *output_shape, rank), in pixels."""
        return self._transformer.grid(x, *self._features_and_head(x, fixed, keywords))

    def flow(self, x: jax.Array, *fixed: jax.Array, **keywords: Any) -> jax.Array:
        """`grid` less each pixel's own position, as `spatial.warp` and `spatial.losses` take it."""
        return self._transformer.flow(x, *self._features_and_head(x, fixed, keywords))

    def matrix(self, x: jax.Array, *fixed: jax.Array, **keywords: Any) -> jax.Array:
        """The predicted (N, rank + 1, rank + 1), from output to input pixels. Splines and flows have none."""
        return self._transformer.matrix(x, *self._features_and_head(x, fixed, keywords))

    def __call__(self, x: jax.Array, *fixed: jax.Array, **keywords: Any) -> jax.Array:
        """The warped `x`. The localisation network gets the keywords, and `fixed` as further channels."""
        return self._transformer.resample(x, self.grid(x, *fixed, **keywords))

    def _features_and_head(
        self, x: jax.Array, fixed: Sequence[jax.Array], keywords: Any
    ) -> tuple[jax.Array, ...]:
        features = self.localisation(self._transformer.seen(x, fixed, batch_axes=1), **keywords)
        return features, self.weight[...], self.bias[...]


class OnnxModule(nnx.Module):
    """An imported model whose parameters are `nnx.Param`s and whose buffers are `nnx.BatchStat`s.

    It starts in inference mode, which is `model.for_inference()`. After `train()`, calls update running
    statistics and Dropout drops.

    Args:
        model: What `jaxonnx.load` returned.
        rngs: Its `dropout` stream seeds training calls; by default the seed is 0.
        batch_statistics, axis_name: As for `Model.apply_training`. A call may give its own.
    """

    batch_statistics: bool | Sequence[str] | None = None
    axis_name: Hashable = None

    def __init__(
        self,
        model: Model,
        *,
        rngs: nnx.Rngs | None = None,
        batch_statistics: bool | Sequence[str] | None = None,
        axis_name: Hashable = None,
    ) -> None:
        self.batch_statistics, self.axis_name = norms_chosen(batch_statistics), axis_name
        params, buffers = unshared(model.params), unshared(model.buffers)
        self.params = nnx.data({name: nnx.Param(value) for name, value in params.items()})
        self.buffers = nnx.data({name: nnx.BatchStat(value) for name, value in buffers.items()})
        self.rngs = nnx.Rngs(dropout=0 if rngs is None else rngs.dropout())
        self.deterministic = True
        self._program = model._program

    def __call__(
        self,
        *inputs: Any,
        key: jax.Array | None = None,
        batch_statistics: bool | Sequence[str] | None = None,
        axis_name: Hashable = None,
    ) -> Any:
        """Run the model, as `Model.__call__` does."""
        model = self.to_model()
        if self.deterministic:
            return model.for_inference().apply(model.params, *inputs, key=key)
        outputs, buffers = model.apply_training(
            model.params,
            model.buffers,
            *inputs,
            key=self.rngs.dropout() if key is None else key,
            batch_statistics=self.batch_statistics if batch_statistics is None else batch_statistics,
            axis_name=self.axis_name if axis_name is None else axis_name,
        )
        for name, value in buffers.items():
            if value is not model.buffers[name]:
                self.buffers[name][...] = value
        return outputs

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """Let `nnx.view` choose the mode. There is one switch, and `deterministic` wins."""
        choices = (deterministic, use_running_average, self.deterministic)
        self.deterministic = next(choice for choice in choices if choice is not None)

    def to_model(self) -> Model:
        """The model with this module's present weights, to `save` or `run`."""
        params, buffers = ({n: v[...] for n, v in group.items()} for group in (self.params, self.buffers))
        return Model(params, buffers, self._program)
