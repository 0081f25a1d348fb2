from typing import Any


def with_automatic_axes(function: Any, *args: Any) -> Any:
    return function(*args)
