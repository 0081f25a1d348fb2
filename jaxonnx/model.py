"""The model that users hold: a frozen pytree of parameters, buffers and a static program."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import jax
import numpy as np
import onnx
from jax.typing import DTypeLike

from jaxonnx._convert.files import CacheFolder, Source, writer_to
from jaxonnx._convert.passes import Mode
from jaxonnx._convert.program import (
    NodeInfo,
    Options,
    Program,
    ValueInfo,
    WeightInfo,
    adopted,
    list_nodes,
    list_weights,
    load_part,
    load_program,
    owned_weight,
    short_text,
    summarise,
    to_proto,
    weights_in_type,
)
from jaxonnx._convert.run import (
    Bucketed,
    plan_for,
    require_pooled_batch,
    require_values,
    run_with_weight_cache,
)
from jaxonnx._core import (
    RECORDER,
    InvalidError,
    ModelWarning,
    UnsupportedError,
    describe,
    listing,
    one_of,
    require,
)
from jaxonnx._inspect import NonFinite, Summary, first_non_finite, gradients_of, summary_of
from jaxonnx._source import write_source

_AS_WRITTEN = Mode()


def load(
    source: Source,
    *,
    trainable: Iterable[str] = (),
    frozen: Iterable[str] = (),
    operators: Mapping[str, Callable[..., Any]] | None = None,
    max_loop_iterations: int | None = None,
    weight_names: Literal["file", "modules"] = "file",
    dequantize: bool = False,
    stop_gradient: Iterable[str] = (),
    checkpoint_format: Literal[1, 2] | None = None,
    remat: bool | Iterable[str] = False,
    cache: str | os.PathLike[str] | None = None,
) -> "Model":
    """Turn an ONNX model into a JAX one. It needs no sample input.

    Args:
        source: A path, bytes, a file opened for binary reading, or an `onnx.ModelProto`.
        trainable: Names or glob patterns of weights to put in `params`, by their names in the file or by
            their modules. Only its exact name makes a parameter of a running statistic, a scale or a table.
        frozen: The same for parameters to move to `buffers`. Where both lists match a name, the more
            specific entry wins. A norm whose running mean is frozen uses it in training too.
        operators: Functions by "Name" or "domain::Name", which add or replace operators, or by "node:"
            and a node's name or glob pattern. Each gets a node's inputs by position and its attributes
            by keyword, in snake case. A key that matches no node gives a `ModelWarning`.
        max_loop_iterations: The most iterations of a Loop whose trip count is not known while
            tracing. Reverse-mode gradients of such a loop need it.
        weight_names: With "modules", a weight whose name the exporter made up is named by its module:
            "encoder.layer.5.output.dense.weight" for "onnx::MatMul_864". `save` keeps the file's names.
        dequantize: Make quantised weights float parameters, so that they train. Each call rounds them as
            `save` will, in the file's own format.
        stop_gradient: Names or glob patterns of tensors or nodes that pass no gradient, for a file that has
            lost its `detach`.
        checkpoint_format: Give `params` and `buffers` the names and the split of that earlier format, to
            restore a layer's state tree into.
        remat: Save memory in the backward pass, by computing intermediates again. Each module that has
            one of these names or glob patterns is one `jax.checkpoint`. True parts the whole model evenly.
        cache: A folder of your own for the programs that plain calls compile. A later process runs them
            without tracing or compiling.
    """
    one_of(weight_names, "weight_names", ("file", "modules"))
    one_of(checkpoint_format, "checkpoint_format", (None, 1, 2))
    require(isinstance(dequantize, bool), f"dequantize={dequantize!r}", "True or False")
    require(isinstance(operators, Mapping | None), f"operators={describe(operators)}", "a dict of functions")
    require(isinstance(cache, str | os.PathLike | None), f"cache={cache!r}", "the path of a folder")
    options = Options(
        _names(trainable, "trainable"),
        _names(frozen, "frozen"),
        operators or {},
        max_loop_iterations,
        weight_names == "modules",
        dequantize,
        _names(stop_gradient, "stop_gradient"),
        checkpoint_format,
        remat if isinstance(remat, bool) else _names(remat, "remat"),
        cache=None if cache is None else CacheFolder(cache),
    )
    program, params, buffers, messages = load_program(source, options)
    for message in messages:
        warnings.warn(message, ModelWarning, stacklevel=2)
    return Model(params, buffers, program)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An ONNX model as a JAX function. `jaxonnx.load` makes one.

    Attributes:
        params: The trainable float tensors, by their names in the file or by their modules.
        buffers: Running statistics, quantised weights and whatever was frozen.
    """

    params: dict[str, jax.Array]
    buffers: dict[str, jax.Array]
    _program: Program = field(metadata={"static": True})

    @property
    def input_names(self) -> tuple[str, ...]:
        """The positional inputs, in order. Inputs that an initializer backs are left out."""
        return self._program.input_names

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs, in order."""
        return self._program.contents.graph.outputs

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        """The `name`, `dtype` and `shape` of each positional input. A free axis is its name, or None."""
        types = self._program.contents.input_types
        return tuple(ValueInfo(name, types[name].dtype, types[name].shape) for name in self.input_names)

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """The same for each output. What the file does not declare is None."""
        types = self._program.contents.graph.output_types
        return tuple(ValueInfo(name, t.dtype, t.shape) for name, t in zip(self.output_names, types))

    @property
    def nodes(self) -> tuple[NodeInfo, ...]:
        """The `name`, `op_type`, `inputs` and `outputs` of each node of the main graph, in running order."""
        return list_nodes(onnx.load_model_from_string(self._program.skeleton), self._program.renamed)

    @property
    def weights(self) -> tuple[WeightInfo, ...]:
        """The `name`, `shape`, `dtype`, `kind`, `reason` and `tied_to` of each parameter and buffer."""
        return list_weights(self._program, self.params, self.buffers)

    def __call__(self, *inputs: Any, key: jax.Array | None = None) -> Any:
        """Run the compiled model on its own weights. Gives the one output, or a tuple of several.

        It runs the file as it is written. Without a `key`, random operators draw afresh at each call.
        On a CPU it keeps what follows from the weights alone, such as their float32 form, between calls.
        """
        return _one_or_tuple(self._results(None, self._by_name(self.params, inputs), self.output_names, key))

    def apply(self, params: Mapping[str, Any], *inputs: Any, key: jax.Array | None = None) -> Any:
        """Run the model with `params`. Pure, so it goes inside `jit`, `grad`, `vmap` and the rest."""
        require(params is not None, "None for params", "a dict like model.params")
        return _one_or_tuple(self._results(params, self._by_name(params, inputs), self.output_names, key))

    def apply_training(
        self,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        *inputs: Any,
        key: jax.Array | None = None,
        batch_statistics: bool | Iterable[str] | None = None,
        axis_name: Hashable = None,
    ) -> tuple[Any, dict[str, jax.Array]]:
        """Like `apply`, but BatchNormalization uses the batch's statistics and Dropout drops.

        Returns the outputs, and the buffers with updated running statistics.

        Args:
            key: A new random key for each step. A model that must draw needs one.
            batch_statistics: Which norms use the batch's statistics: all, none, or those whose node or
                running statistic has one of these names or glob patterns. By default all but frozen ones.
            axis_name: The axis of a `vmap` or `shard_map` to pool the batch's statistics over.
        """
        feeds, count = self._by_name(params, inputs), len(self.output_names)
        _require_key(key)
        require(isinstance(axis_name, Hashable), f"axis_name={axis_name!r}", "a name, or a tuple of names")
        if RECORDER.value:
            raise UnsupportedError(
                "a model in training mode cannot be exported. Call `apply` in place of `apply_training`; "
                "for a layer, first call `module.eval()` in Flax, or `eqx.nn.inference_mode` in Equinox"
            )
        program, changed = self._program.for_training
        outputs = program.contents.graph.outputs
        plan = plan_for(
            program, params, buffers, feeds, outputs, Mode(True, norms_chosen(batch_statistics), axis_name)
        )
        if batch_statistics is None and axis_name is None:
            require_pooled_batch(plan, feeds)
        results = plan.run(params, buffers, feeds, key)
        new = zip((*changed, *plan.updated), results[count:])
        updates = {
            name: jax.lax.stop_gradient(x).astype(buffers[name].dtype) for name, x in new if name in buffers
        }
        return _one_or_tuple(results[:count]), {**buffers, **updates}

    def for_inference(self) -> "Model":
        """The model in which Dropout passes its input on, and norms read their running statistics."""
        return Model(self.params, self.buffers, self._program.for_inference)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        params: Mapping[str, Any] | None = None,
        key: jax.Array | None = None,
    ) -> dict[str, Any]:
        """Run the model by name. Pure and differentiable, like `apply`.

        Args:
            inputs: Values by name. An intermediate's name replaces what the graph would compute
                there, which gives gradients with respect to it. Only what is needed must be fed.
            outputs: Names of outputs or intermediates; by default the graph's outputs.
            params: Parameters to use in place of the model's own.
            key: The random key for random operators.
        """
        if not isinstance(inputs, Mapping):
            raise InvalidError(f"found {describe(inputs)}, expected a dict of inputs by name")
        names = self.output_names if outputs is None else _names(outputs, "outputs")
        return dict(zip(names, self._results(params, dict(inputs), names, key)))

    def gradients(
        self, loss: Callable[[Any], Any], *inputs: Any, wrt: Iterable[str], key: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """A loss, and its gradients by name, from one backward pass. It goes inside `jit` and `vmap`.

        Args:
            loss: Gets what a call of the model gives, and returns one number.
            wrt: Names of float intermediates, inputs or weights. A node's name stands for its first result.
        """
        _require_key(key)
        feeds, names = self._by_name(self.params, inputs), _names(wrt, "wrt")
        return gradients_of(self._program, self.params, self.buffers, feeds, loss, names, key)

    def find_nan(
        self, *inputs: Any, loss: Callable[[Any], Any] | None = None, key: jax.Array | None = None
    ) -> NonFinite | None:
        """The node at which a NaN or an infinity in the outputs begins, or None if they have none.

        With a `loss`, it goes on to the gradients of the parameters and inputs. A mask's -inf is no fault.
        """
        _require_key(key)
        feeds = self._by_name(self.params, inputs)
        return first_non_finite(self._program, self.params, self.buffers, feeds, loss, key)

    def summary(self, *inputs: Any) -> Summary:
        """A table of the modules, with their outputs and weights. It runs nothing.

        An input may be a `jax.ShapeDtypeStruct`, and one whose shape the file fixes may be left out.
        """
        return summary_of(self._program, self.params, self.buffers, self._by_name(self.params, inputs))

    def bucketed(
        self,
        buckets: Mapping[str, Sequence[int]],
        *,
        fill: Mapping[str, Any] | None = None,
        check: bool = True,
    ) -> Callable[..., Any]:
        """A function like the model's own call, which compiles once for each bucket, not for each length.

        It pads the ends of free axes up to a bucket, and trims the outputs' axes of the same names.

        Args:
            buckets: Sizes, by the name of a free axis. An input past the largest is an error.
            fill: What to pad an input with, by its name. The default is 0.
            check: Compare calls with runs at the exact shape, until their lengths and values are like those
                already compared. A difference is an error: padding is only right for a model that masks it.
        """
        is_coarse = any(w.dtype.itemsize < 4 for w in (*self.params.values(), *self.buffers.values()))
        return Bucketed(self, self.inputs, self.outputs, buckets, fill, check, is_coarse)

    def replace(
        self, *, params: Mapping[str, Any] | None = None, buffers: Mapping[str, Any] | None = None
    ) -> "Model":
        """A model with other parameters or buffers, of the same names and shapes. NumPy arrays are copied.

        It takes any split of the names between the two, and the names in a checkpoint of any release.
        """
        program, weights = adopted(self._program, (self.params, self.buffers), params, buffers)
        new = [
            {name: owned_weight(name, weights[name]) for name in names}
            for names in (program.param_names, program.buffer_names)
        ]
        return Model(new[0], new[1], program)

    def astype(self, dtype: DTypeLike) -> "Model":
        """The model in another float type, such as `jnp.bfloat16`. Pure, so it can go inside a loss.

        A half type goes to the weights of products and embeddings, frozen or not, and to biases and the
        scales of norms. Statistics, frequencies, coordinates and quantisers' ranges keep their type.
        """
        program, weights = weights_in_type(
            self._program, self._program.weights(self.params, self.buffers), dtype
        )
        return Model({n: weights[n] for n in self.params}, {n: weights[n] for n in self.buffers}, program)

    def to_proto(self) -> onnx.ModelProto:
        """The ONNX model that was loaded, with this model's weights. Each call gives a copy of its own.

        A weight that its type in the file cannot hold is an error.
        """
        return to_proto(self._program, self._program.weights(self.params, self.buffers))

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write `to_proto()` to a path, or to a file that is open for binary writing and stays open.

        A path is replaced in one step, so an interrupted save leaves the old file whole. Past 2 GB the
        weights go in a new data file beside it, so such a model needs a path.
        """
        writer_to(path)(self.to_proto())

    def write_source(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model as a Python file to read and edit, with its weights. Gives the path of `model.py`.

        The file has `load_weights()` and `apply(weights, *inputs)`. No existing file is overwritten.
        """
        return write_source(self._program, self.params, self.buffers, folder)

    def cut(self, outputs: Sequence[str] | None = None, *, inputs: Sequence[str] = ()) -> "Model":
        """The part of the model that computes `outputs`, as a model with only the weights it needs.

        Args:
            outputs: Names of the new outputs, such as a backbone's features; by default the old ones.
            inputs: Intermediates that become inputs. They follow any old inputs that are still needed.
        """
        program, fed = self._program, _names(inputs, "inputs")
        names = self.output_names if outputs is None else _names(outputs, "outputs")
        require_values(program, (*fed, *names))
        part, params, buffers, _ = load_part(program, program.weights(self.params, self.buffers), fed, names)
        return Model(params, buffers, part)

    def __repr__(self) -> str:
        return f"jaxonnx.Model(\n{short_text(summarise(self._program))}\n)"

    def _results(
        self,
        params: Mapping[str, Any] | None,
        feeds: dict[str, Any],
        outputs: tuple[str, ...],
        key: jax.Array | None,
    ) -> list[Any]:
        """With the model's own parameters, if `params` is None."""
        _require_key(key)
        if recorder := RECORDER.value:
            return recorder.model_call(self, self.params if params is None else params, feeds, outputs)
        own = self.params if params is None else params
        plan = plan_for(self._program, own, self.buffers, feeds, outputs, _AS_WRITTEN)
        if params is None:
            key = plan.key_for_plain_call(own, feeds) if key is None else key
            return run_with_weight_cache(self, plan, self.params, self.buffers, feeds, key)
        return plan.run(params, self.buffers, feeds, key)

    def _by_name(self, params: Mapping[str, Any], inputs: tuple[Any, ...]) -> dict[str, Any]:
        names = self.input_names
        if len(inputs) > len(names):
            raise InvalidError(f"found {len(inputs)} inputs, expected {len(names)}: {listing(list(names))}")
        if len(inputs) < len(names):  # the likeliest cause is an input in the place of `params`
            self._program.weights(params, self.buffers)
        return dict(zip(names, inputs))


def norms_chosen(batch_statistics: Any) -> bool | tuple[str, ...] | None:
    """`batch_statistics` in a form that hashes."""
    is_plain = isinstance(batch_statistics, bool | None)
    return batch_statistics if is_plain else _names(batch_statistics, "batch_statistics")


def _names(names: Any, argument: str) -> tuple[str, ...]:
    is_list = isinstance(names, Iterable) and not isinstance(names, str)
    listed = tuple(names) if is_list else (names,)
    require(
        all(isinstance(name, str) for name in listed),
        f"{argument}={names!r:.60}",
        "a name, or a list of names",
    )
    return listed


def _require_key(key: Any) -> None:
    if not (key is None or isinstance(key, jax.Array | np.ndarray)):
        raise InvalidError(f"found key={key!r:.60}, expected a random key such as jax.random.key(0)")


def _one_or_tuple(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
