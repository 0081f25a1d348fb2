"""ONNX operators as jit-compiled, differentiable, vmappable JAX functions.

Inputs are positional. Attributes are keyword-only, with ONNX's defaults and its names in snake case.
"""

import importlib as _importlib
import pkgutil as _pkgutil

from jaxonnx.ops._registry import REGISTRY as _REGISTRY

__all__ = []
for _found in _pkgutil.iter_modules(__path__):
    _module = _importlib.import_module(f"{__name__}.{_found.name}")
    _declared = {_o.function for _all in _REGISTRY.values() for _o in _all}
    for _name, _value in vars(_module).items():
        if callable(_value) and getattr(_value, "__wrapped__", None) in _declared:
            globals()[_name] = _value
            __all__.append(_name)
