from typing import Any


def public_value(value: Any) -> Any:
    return value
