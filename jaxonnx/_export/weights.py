"""Finding the arrays that a function holds, so that they keep their names and stay trainable in the file."""

import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonnx._core import canonical, is_float
from jaxonnx._export.closures import LIBRARIES, is_a, variables_of
from jaxonnx._export.graph import Tensor
from jaxonnx.model import Model

TRAINING_REMEDY = "First call `module.eval()` in Flax, or `eqx.nn.inference_mode(module)` in Equinox"
_NEAR = (jax.Array, np.ndarray, Mapping, list, tuple)


class _Place(NamedTuple):
    """Where something was found: under a variable of the function, if any, at a path."""

    variable: str
    path: tuple[str, ...] = ()
    group: str = "param"

    def at(self, key: Any, group: str | None = None) -> "_Place":
        return _Place(self.variable, (*self.path, str(key)), group or self.group)

    def __str__(self) -> str:
        return ".".join(filter(None, (self.variable, *self.path)))


class Weights:
    """The arrays within reach of a function: in a module, a pytree, a closure or a global that it names.

    JAX hands them back as a jaxpr's constants, and they are recognised by their memory.

    Attributes:
        in_training: The layers that are set to training, by path. A call may still override that.
    """

    def __init__(self, function: Any) -> None:
        self.in_training: dict[str, Any] = {}
        self._places: dict[Any, _Place] = {}
        self._tensors: dict[Any, Tensor] = {}
        self._seen: dict[int, Any] = {}  # holding them keeps their ids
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
            if isinstance(value, np.ndarray) and value.dtype == np.float64 and value.ndim:
                self._places.setdefault(_content(value), place)  # JAX narrows it, into new memory
        elif isinstance(value, Model):
            yield from ((w, place.at(name, "param")) for name, w in value.params.items())
            yield from ((w, place.at(name, "buffer")) for name, w in value.buffers.items())
        elif is_a(value, "flax.nnx", "Variable"):
            yield (
                value.get_value(),
                place._replace(group="param" if is_a(value, "flax.nnx", "Param") else "buffer"),
            )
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
        elif jax.tree_util.all_leaves([value]):  # any other object, of which only what lies near is a weight
            is_own = type(value).__module__.partition(".")[0] not in LIBRARIES
            attributes = getattr(value, "__dict__", {}).items() if is_own else ()
            yield from ((x, place.at(name)) for name, x in attributes if isinstance(x, _NEAR) or callable(x))
        else:
            group = "buffer" if is_a(value, "equinox.nn", "State") else None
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

    def tensor(self, value: Any) -> Tensor | None:
        """The weight that a jaxpr's constant is, if it is one."""
        if not isinstance(value, jax.Array | np.ndarray) or value.size == 0:
            return None
        key = _identity(value)
        if key not in self._places and isinstance(value, np.ndarray) and value.dtype == np.float32:
            key = _content(value)
        if key not in self._places and isinstance(value, jax.Array) and value.ndim and is_float(value.dtype):
            self._places[key], self._seen[id(value)] = _Place("table", group="buffer"), value  # a cache, say
        is_quantised = value.dtype.itemsize == 1 and value.dtype != np.bool_
        if key not in self._places or not (is_float(value.dtype) or is_quantised):
            return None
        group = "buffer" if is_quantised else self._places[key].group
        made = Tensor(np.dtype(value.dtype), value.shape, stored=value, group=group, is_fixed=True)
        return self._tensors.setdefault(key, made)

    def named(self, used: Sequence[Tensor]) -> list[Tensor]:
        """The weights among `used`, named, in the module's order. A variable with all params is left out."""
        live = set(used)
        places = {
            self._tensors[key]: place for key, place in self._places.items() if self._tensors.get(key) in live
        }
        holders = {place.variable for place in places.values() if place.group == "param"}
        for tensor, place in places.items():
            is_implied = place.path and holders <= {place.variable}
            tensor.name = str(place._replace(variable="") if is_implied else place) or "weight"
        return list(places)


def _identity(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return id(array)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _content(array: np.ndarray) -> Any:
    with np.errstate(over="ignore"):
        return array.shape, hash(array.astype(canonical(array.dtype)).tobytes())
