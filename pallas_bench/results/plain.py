"""Makes values safe for any JSON reader or terminal, and checks the types of stored values."""

import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

# Control characters other than the line break, and those that reverse the order of text.
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def without_controls(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def strict_json(value: Any) -> Any:
    """Converts a value for strict JSON: NaN and infinity to None, and unknown types to text."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(strict_json(key)): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    return str(value).encode(errors="backslashreplace").decode()  # A file name may not be UTF-8.


def has_type(value: Any, hint: Any) -> bool:
    """Whether a value that was read from JSON fits a type annotation. Any number fits `int`."""
    if isinstance(hint, typing.TypeAliasType):
        return has_type(value, hint.__value__)
    if typing.is_typeddict(hint):
        return _fits_typed_dict(value, hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, one) for one in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(has_type(x, arguments[-1]) for x in items)
    return hint is Any or isinstance(value, int | float if hint in (int, float) else hint)


def _fits_typed_dict(value: Any, hint: Any) -> bool:
    """Whether a value has the keys that `hint` requires. A later release may add other keys."""
    if not isinstance(value, dict) or not hint.__required_keys__ <= value.keys():
        return False
    hints = typing.get_type_hints(hint)
    return all(has_type(value[name], hints[name]) for name in hints.keys() & value.keys())
