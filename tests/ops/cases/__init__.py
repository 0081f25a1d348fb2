"""One table of operator calls. Each module here lists a family's rows in `CASES`."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxonnx._core.registry import REGISTRY, Operator
from jaxonnx._core.values import as_data


@dataclass
class Case:
    """A call on small inputs, away from any kink or tie, so that finite differences are valid.

    `function` is a public operator, or one that only models have, such as "com.microsoft::BiasGelu".
    Every float32 NumPy array among `inputs` is differentiated, unless its position is in `fixed`.
    Arrays are traced. Lists and Python numbers are static.
    """

    function: Callable | str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    fixed: tuple = ()
    label: str = ""

    @property
    def name(self):
        return self.function if isinstance(self.function, str) else self.function.__name__

    def __str__(self):
        return self.name + (f"-{self.label}" if self.label else "")

    @property
    def operator(self) -> Operator:
        if isinstance(self.function, str):
            domain, _, op_type = self.function.rpartition("::")
            return REGISTRY[domain, op_type][-1]
        function = inspect.unwrap(self.function)
        return next(o for found in REGISTRY.values() for o in found if o.function is function)

    @property
    def traced(self):
        """The positions of the inputs that are data."""
        arrays = [i for i, value in enumerate(self.inputs) if isinstance(value, np.ndarray)]
        return [i for i in arrays if self.operator.input_name(i) not in self.operator.static]

    @property
    def floats(self):
        """The positions of the inputs to differentiate."""
        return [i for i in self.traced if self.inputs[i].dtype == np.float32 and i not in self.fixed]

    def of(self, positions):
        """The call as a function of the inputs at `positions`, and those inputs."""

        def function(*values):
            given = dict(enumerate(self.inputs)) | dict(zip(positions, values))
            if not isinstance(self.function, str):
                return self.function(*given.values(), **self.attributes)
            given |= {i: as_data(given[i]) for i in self.traced}
            return self.operator.function(*given.values(), **self.attributes)

        return function, [self.inputs[i] for i in positions]


def all_cases():
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return [case for module in modules for case in module.CASES]
