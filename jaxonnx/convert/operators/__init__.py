"""Operators that only graphs have, and adapters for old revisions. Importing this registers them all."""

import importlib
import pkgutil

for _name in (__name__, "jaxonnx._domains", "jaxonnx._convert.control"):
    for _found in pkgutil.walk_packages(importlib.import_module(_name).__path__, _name + "."):
        importlib.import_module(_found.name)
importlib.import_module("jaxonnx._convert.run.slicing")
