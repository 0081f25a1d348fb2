"""One table of operator calls. Each module here lists a family's rows in `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Case:
    """A call on small inputs, away from any kink or tie, so that finite differences are valid.

    Every float32 NumPy array among `inputs` is differentiated and batched, unless its position is
    in `fixed`. Integer arrays are traced. Lists and Python numbers are static.
    """

    function: Callable
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    fixed: tuple = ()
    label: str = ""

    def __str__(self):
        return self.function.__name__ + (f"-{self.label}" if self.label else "")


def all_cases():
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return [case for module in modules for case in module.CASES]
