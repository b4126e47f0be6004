"""JSON files checked against type annotations, with errors that name the value at fault."""

import dataclasses
import difflib
import json
import reprlib
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pi0_model.errors import SetupError

_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    dict: "an object",
    tuple: "a list",
}


def read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :][:20]
        where = f"at {found!r}" if found else "where the file ends"
        raise SetupError(f"{path} is not valid JSON: {error}, {where}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    checked: dict[str, Any] = convert(document, dict[str, Any], str(path))
    return checked


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if document.setdefault(key, value) is not value:
            raise ValueError(f"the key {key!r} is given twice")
    return document


def refuse_unknown(keys: Iterable[str], known: Iterable[str], where: str) -> None:
    known = sorted(known)
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise SetupError(f"{where}: unknown key {key!r}; {hint}")


def convert(value: Any, kind: Any, where: str) -> Any:
    """Return the JSON `value` as `kind`: lists become tuples, and objects dataclasses."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, types.UnionType):  # X | None
        return None if value is None else convert(value, arguments[0], where)
    if origin is Literal:
        if value in arguments:
            return value
        raise SetupError(f"{where} must be one of {list(arguments)}, not {reprlib.repr(value)}")
    if dataclasses.is_dataclass(kind):
        return _convert_dataclass(convert(value, dict[str, Any], where), kind, where)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(convert(item, arguments[0], f"{where}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: convert(item, arguments[1], f"{where}.{key}") for key, item in value.items()}
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    if kind in (bool, str) and type(value) is kind:
        return value
    raise SetupError(f"{where} must be {_EXPECTED[origin]}, not {reprlib.repr(value)}")


def _convert_dataclass(values: dict[str, Any], kind: Any, where: str) -> Any:
    hints = get_type_hints(kind)
    refuse_unknown(values, hints, where)
    for field in dataclasses.fields(kind):
        if field.name not in values and field.default is dataclasses.MISSING:
            raise SetupError(f"{where} has no {field.name!r}")
    return kind(**{key: convert(v, hints[key], f"{where}.{key}") for key, v in values.items()})
