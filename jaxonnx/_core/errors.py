"""The errors that jaxonnx raises on purpose. Each is also the built-in that a user would catch."""

import difflib
from collections.abc import Iterable

from jax.errors import InconclusiveDimensionOperation

from jaxonnx._core.symbolic import constraint_advice


class Error(Exception):
    """Base of every error that jaxonnx raises on purpose."""


class InvalidError(Error, ValueError):
    """A model, input or attribute breaks the rules."""


class OutOfRangeError(InvalidError, IndexError):
    """An index that is known on the host lies outside its axis."""


class NotKnownError(InvalidError):
    """A value decides a shape or must be read on the host, but is being traced."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but needs something that jaxonnx does not have."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A model or its weights are not where they should be."""


class ModelWarning(UserWarning):
    """The model runs, but probably not as meant. Given once for each model and cause."""


# What JAX and NumPy raise for operands that do not fit together.
OPERAND_ERRORS = (
    ArithmeticError,
    IndexError,
    MemoryError,
    NotImplementedError,
    TypeError,
    ValueError,
    InconclusiveDimensionOperation,
)


def located(error: Exception, where: str) -> Error:
    """Return `error` as a jaxonnx error of the same kind, with `where` before its message."""
    if isinstance(error, Error):
        return type(error)(f"{where}: {error}")
    kind = UnsupportedError if isinstance(error, NotImplementedError) else InvalidError
    text = str(error) or type(error).__name__
    advice = constraint_advice(text)
    return kind(f"{where}: {text.partition(chr(10))[0].rstrip('.') + advice if advice else text}")


def printable(text: str) -> str:
    """Escape what a terminal would act on, so that a name from a model stays text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listing(names: list[str], most: int = 8) -> str:
    """Quote the first few names for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "none") + more


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """The end of a message that offers the names nearest to one that is unknown."""
    spellings = {str(choice).lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), spellings, n=3, cutoff=0.6)
    return f". Did you mean {' or '.join(repr(spellings[found]) for found in nearest)}?" if nearest else ""
