"""The one name that pickles of models and layers need, so that private modules are free to move."""

import copyreg
from dataclasses import astuple
from typing import Any

from jaxonnx._convert.program import Program
from jaxonnx._core import UnsupportedError
from jaxonnx.spatial._transformer import Transformer

# Format 1 had no number, and named the classes themselves. Raise this whenever their fields change.
FORMAT = 3


def restore(format_number: int, what: str, fields: tuple[Any, ...]) -> Any:
    if format_number > FORMAT:
        raise UnsupportedError(f"the pickle has format {format_number}, past {FORMAT}. Upgrade jaxonnx")
    return {"program": Program, "transformer": Transformer}[what](*fields)


def _plain(value: Any) -> Any:
    return (
        tuple(map(_plain, value)) if isinstance(value, tuple) else value
    )  # a named tuple would name its module


copyreg.pickle(Program, lambda program: (restore, (FORMAT, "program", _plain(program.fields))))
copyreg.pickle(Transformer, lambda settings: (restore, (FORMAT, "transformer", astuple(settings))))
