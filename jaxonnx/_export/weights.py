"""Finding the arrays that a function holds, so that they keep their names and stay trainable in the file."""

import contextlib
import functools
import operator
import types
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonnx._core import canonical, is_float
from jaxonnx._export.closures import LIBRARIES, is_a, replaced, variables_of
from jaxonnx._export.graph import Tensor, stored_type
from jaxonnx.model import Model

TRAINING_REMEDY = "First call `module.eval()` in Flax, or `eqx.nn.inference_mode(module)` in Equinox"
_CONTAINERS = (jax.Array, np.ndarray, Mapping, list, tuple)


class _Place(NamedTuple):
    """Where something was found: at a path under a variable of the function, if any.

    `group` is "param" or "buffer" if a framework says so, and otherwise empty.
    """

    variable: str
    path: tuple[str, ...] = ()
    group: str = ""

    def at(self, key: Any, group: str | None = None) -> "_Place":
        return _Place(self.variable, (*self.path, str(key)), group or self.group)

    def __str__(self) -> str:
        return ".".join(filter(None, (self.variable, *self.path)))


class Weights(contextlib.ExitStack):
    """The arrays within reach of a function: in a module, a pytree, a closure or a global that it names.

    JAX hands them back as a jaxpr's constants, and they are recognised by their memory. So until this
    context ends, variables of Flax or Keras that share an array, as a layer and its clone do, get copies.

    Attributes:
        in_training: The layers that are set to training, by path. A call may still override that.
        unbuilt: The Keras layers that have not been called yet, and have no weights.
    """

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.in_training: dict[str, Any] = {}
        self.unbuilt: list[Any] = []
        self._places: dict[Any, _Place] = {}
        self._tensors: dict[Any, Tensor] = {}
        self._seen: dict[int, Any] = {}  # holding them keeps their ids
        self._in_variables: set[Any] = set()
        self._stream_keys: set[int] = set()
        pending = deque([(function, _Place(""))])
        while pending:
            value, place = pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                inner = list(self._inside(value, place))
                # A path in a module is a better name than a variable of some function in it.
                pending.extend(x for x in inner if isinstance(x[0], types.FunctionType))
                pending.extendleft(x for x in reversed(inner) if not isinstance(x[0], types.FunctionType))

    def _inside(self, value: Any, place: _Place) -> Iterator[tuple[Any, _Place]]:
        if isinstance(value, jax.core.Tracer | type | types.ModuleType):
            return
        if isinstance(value, jax.Array | np.ndarray):
            self._places.setdefault(_identity(value), place)
            if _is_found_by_content(value):
                self._places.setdefault(_content(value), place)
        elif isinstance(value, Model):
            yield from ((w, place.at(name, "param")) for name, w in value.params.items())
            yield from ((w, place.at(name, "buffer")) for name, w in value.buffers.items())
        elif is_a(value, "flax.nnx", "RngKey"):
            self._stream_keys.add(id(value.get_value()))
        elif is_a(value, "flax.nnx", "Variable"):
            group = "param" if is_a(value, "flax.nnx", "Param") else "buffer"
            yield self._own_array(value.get_value(), value.set_value), place._replace(group=group)
        elif is_a(value, "keras", "Layer"):
            self.unbuilt += [] if value.built or value.weights else [value]
            yield from ((variable, place) for variable in value.weights)
        elif is_a(value, "keras", "Variable"):  # its path is unique, and already names its layer
            own_place = _Place("", tuple(value.path.split("/")), "param" if value.trainable else "buffer")
            yield self._own_array(value.value, value.assign), own_place
        elif isinstance(value, Mapping):
            yield from (
                (x, place.at(key, "buffer" if key == "batch_stats" else None)) for key, x in value.items()
            )
        elif isinstance(value, functools.partial | types.MethodType) or hasattr(value, "__wrapped__"):
            yield from self._wrapped(value, place)
        elif isinstance(value, types.FunctionType):
            named = variables_of(value).items()
            yield from ((x, place.at(name) if place.path else _Place(name)) for name, x in named)
        elif callable(value) or is_a(value, "flax.nnx", "Module"):
            yield from self._attributes(value, place)
            yield type(value).__call__, place
        elif jax.tree_util.all_leaves([value]):
            # a plain object: search its arrays and functions, but no further
            is_own = type(value).__module__.partition(".")[0] not in LIBRARIES
            attributes = getattr(value, "__dict__", {}).items() if is_own else ()
            yield from (
                (x, place.at(name)) for name, x in attributes if isinstance(x, _CONTAINERS) or callable(x)
            )
        else:
            group = "buffer" if is_a(value, "equinox.nn", "State") else ""
            for path, x in jax.tree.leaves_with_path(value, is_leaf=lambda x: x is not value):
                yield x, place.at(jax.tree_util.keystr(path, simple=True), group)

    def _wrapped(self, value: Any, place: _Place) -> Iterator[tuple[Any, _Place]]:
        if isinstance(value, functools.partial):
            yield value.func, place
            yield from ((x, _Place(f"argument_{i}")) for i, x in enumerate(value.args))
            yield from ((x, _Place(name)) for name, x in value.keywords.items())
        elif isinstance(value, types.MethodType):
            yield from self._attributes(value.__self__, place)
            yield from ((x, place) for x in (value.__self__, value.__func__))
        else:
            inner = value.__wrapped__
            yield inner, place
            if isinstance(value, types.FunctionType):  # a decorator may hold weights of its own
                yield from ((x, _Place(name)) for name, x in variables_of(value).items() if x is not inner)

    def _attributes(self, value: Any, place: _Place) -> Iterator[tuple[Any, _Place]]:
        attributes: Mapping[Any, Any] = {} if isinstance(value, Model) else getattr(value, "__dict__", {})
        if any(
            attributes.get(flag) is False for flag in ("deterministic", "use_running_average", "inference")
        ):
            self.in_training[str(place) or type(value).__name__] = value
        group = "buffer" if is_a(value, "flax.nnx", "Module") else None  # there, what trains is a Param
        yield from ((x, place.at(name, group)) for name, x in attributes.items())

    def _own_array(self, array: Any, assign: Callable[[Any], Any]) -> Any:
        """A variable's array. If another variable has the same one, it is assigned a copy for now."""
        if not _is_numbers(array):
            return array
        if _identity(array) in self._in_variables:
            self.callback(assign, array)
            assign(array := array.copy())
        self._in_variables.add(_identity(array))
        return array

    def is_stream_key(self, value: Any) -> bool:
        """Whether it is the key of an `nnx.Rngs`, which gives other numbers at each call."""
        return id(value) in self._stream_keys

    def tensor(self, value: Any) -> Tensor | None:
        """The weight that a jaxpr's constant is, if it is one."""
        if not _is_numbers(value) or value.size == 0:
            return None
        key = _identity(value)
        if key not in self._places and isinstance(value, np.ndarray) and value.dtype == np.float32:
            key = _content(value)
        if key not in self._places and isinstance(value, jax.Array) and value.ndim and is_float(value.dtype):
            self._places[key], self._seen[id(value)] = _Place("table", group="buffer"), value  # a cache, say
        is_quantised = value.dtype.itemsize == 1 and value.dtype != np.bool_
        if key not in self._places or not (is_float(value.dtype) or value.dtype.kind == "c" or is_quantised):
            return None
        group = "buffer" if is_quantised else self._places[key].group
        stored = np.stack([np.real(value), np.imag(value)], -1) if value.dtype.kind == "c" else value
        made = Tensor(*stored_type(value), stored=stored, group=group or "param", is_fixed=True)
        made.is_declared = bool(group)
        return self._tensors.setdefault(key, made)

    def named(self, used: Sequence[Tensor]) -> list[Tensor]:
        """The weights among `used`, in the module's order. Names omit a variable that has all parameters."""
        live = set(used)
        places = {
            self._tensors[key]: place for key, place in self._places.items() if self._tensors.get(key) in live
        }
        holders = {place.variable for place in places.values() if place.group != "buffer"}
        for tensor, place in places.items():
            is_implied = place.path and holders <= {place.variable}
            tensor.name = str(place._replace(variable="") if is_implied else place) or "weight"
        return list(places)


def with_separate_arrays(function: Any) -> Any:
    """The function with a copy where two leaves of its pytrees are one array: JAX trains them apart."""
    first_holders: dict[Any, Any] = {}  # by an array's identity, the container and position that keep it
    copies: dict[Any, Any] = {}
    by_content: dict[Any, Any] = {}

    def own(array: Any, holder: Any) -> Any:
        if _is_found_by_content(array) and by_content.setdefault(_content(array), array) is not array:
            array = copies.setdefault(id(array), array.astype(canonical(array.dtype)))
        if holder is None or first_holders.setdefault(_identity(array), holder) == holder:
            return array
        return copies.setdefault(holder, array.astype(canonical(array.dtype)).copy())

    def separated(tree: Any, holder: Any, visits: Counter[int], parents: tuple[int, ...] = ()) -> Any:
        if _is_numbers(tree):
            return own(tree, holder) if is_float(tree.dtype) or tree.dtype.kind == "c" else tree
        if id(tree) in parents or any(is_a(tree, "flax.nnx", name) for name in ("Pytree", "Variable")):
            return tree  # Flax says itself what is tied
        try:
            children, structure = jax.tree.flatten(tree, is_leaf=lambda x: x is not tree)
        except (TypeError, ValueError):  # no valid pytree, such as a dict whose keys have no order
            return tree
        visits[id(tree)] += 1
        container, parents = (id(tree), visits[id(tree)]), (*parents, id(tree))
        new = [separated(child, (*container, i), visits, parents) for i, child in enumerate(children)]
        return tree if all(map(operator.is_, new, children)) else jax.tree.unflatten(structure, new)

    return replaced(function, lambda value: separated(value, None, Counter()), {})


def _is_numbers(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)
    return is_array and isinstance(value.dtype, np.dtype)


def _identity(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return id(array)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _is_found_by_content(array: Any) -> bool:
    """JAX narrows NumPy's float64 into new memory, so only the values tell which array a constant was."""
    return isinstance(array, np.ndarray) and array.dtype == np.float64 and array.ndim > 0


def _content(array: Any) -> Any:
    with np.errstate(over="ignore"):
        return array.shape, hash(array.astype(canonical(array.dtype)).tobytes())
