"""Turns TOML tables into the schema's structs, key by key, so that every error can say where it is."""

from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from devwatch.config.schema import ACTIONS, Action, Config
from devwatch.errors import located
from devwatch.text import suggest

S = TypeVar("S", bound=msgspec.Struct)
_TOML_WORDS = {
    "Expected": "expected",
    " | null": "",
    "`bool`": "true or false",
    "`str`": "text in quotes",
    "`int`": "a number",
    "`float`": "a number",
    "`array`": "a list in brackets",
    "`object`": "a table",
}


def build(kind: type[S], table: object) -> S:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table, not {table!r:.60}")
    check_keys(kind, table)
    values = {}
    for key, field in _fields(kind).items():
        if key in table:
            values[field.name] = _value(key, field.type, table[key])
        elif field.required:
            raise ValueError(f'"{key}" is missing')
    return kind(**values)


def check_keys(kind: type[msgspec.Struct], table: dict[str, Any]) -> None:
    fields = _fields(kind)
    for key in table:
        if key in fields:
            continue
        if kind is not Config and key in _fields(Config):
            hint = "it belongs at the top of the file, above every table"
        else:
            hint = suggest(key, fields) if fields else "it takes none"
        raise ValueError(f"unknown key {key!r:.60}; {hint}")


def list_of_tables(key: str, value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
        raise ValueError(f"{key}: write each one under [[{key}]], with two pairs of brackets")
    return value


def place_of(key: str, number: int, table: dict[str, Any]) -> str:
    return f"{key} {table['name']!r:.60}" if "name" in table else f"{key} {number}"


def _value(key: str, kind: Any, value: Any) -> Any:
    inner: Any = next(iter(get_args(kind)), None)
    if inner is Action:
        with located(key):
            return tuple(map(_action, value if isinstance(value, list) else [value]))
    if _is_table(inner) and get_origin(kind) is tuple:
        built = []
        for number, table in enumerate(list_of_tables(key, value), 1):
            with located(place_of(key, number, table)):
                built.append(build(inner, table))
        return tuple(built)
    with located(key):
        return build(inner, value) if _is_table(inner) else _scalar(kind, value)


def _scalar(kind: Any, value: object) -> Any:
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise ValueError(f"{value!r:.60} is not allowed; {suggest(str(value), get_args(kind))}")
    if parse := getattr(next(iter(get_args(kind)), kind), "parse", None):
        return parse(value)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error)
        for word, toml_word in _TOML_WORDS.items():
            message = message.replace(word, toml_word)
        raise ValueError(message) from None


def _action(value: object) -> Action:
    options = dict(value) if isinstance(value, dict) else {"do": value}
    name = options.pop("do", None)
    if name is None:
        raise ValueError('"do" is missing; write, for example, { do = "stop", grace = "10s" }')
    if not isinstance(name, str) or name not in ACTIONS:
        raise ValueError(f"there is no action {name!r:.60}; {suggest(str(name), ACTIONS)}")
    with located(name):
        return build(ACTIONS[name], options)


def _is_table(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


@cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}
