"""The base of all settings that users write, and the wording of what is wrong with them."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from uniorch.core.errors import InputError, suggest

Location = tuple[str | int, ...]
# Pydantic names the branch of a union in an error's location. Tags start with this, so they can be left out.
UNION_TAG = "form:"

_TOO_DEEP = "is nested too deeply; flatten it"
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def shown(value: Any) -> str:
    """A value of any size or depth, for a message."""
    try:
        return _BRIEF.repr(value)[:80]
    except ValueError:  # Python refuses to spell a number of thousands of digits.
        return "a huge number"


def normalise_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def refuse_repeats(values: Iterable[str], remedy: str) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"'{min(repeated)}' is given twice; {remedy}")


# A list of names may also be written as one string.
Listed = BeforeValidator(_listed)
AnyCase = BeforeValidator(_lower)
Whole = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]


class Settings(BaseModel):
    """The base of a mapping that users write.

    Keys may come in any letter case, and a key without a value takes its default.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, str_strip_whitespace=True
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        tidy: dict[str, Any] = {}
        for written, value in data.items():
            key = normalise_key(written)
            if key in tidy:
                raise ValueError(f"'{key}' is given twice; keep one of the two")
            field = cls.model_fields.get(key)
            nullable = field is not None and type(None) in get_args(field.annotation)
            if value is not None or field is None or nullable:
                tidy[key] = value
        return tidy


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(model: type[SettingsT], data: Any, fail: Callable[[Location, str], InputError]) -> SettingsT:
    """Builds ``model`` from ``data``, or raises what ``fail`` makes of the first problem."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the more useful message.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    except RecursionError:
        raise fail((), _TOO_DEEP) from None
    location = tuple(part for part in first["loc"] if not str(part).startswith(UNION_TAG))
    if first["type"] == "extra_forbidden":
        problem = f"unknown key; {suggest(str(location[-1]), _known_keys(model, location[:-1]))}"
    elif first["type"] == "missing":
        problem = "is missing; add it"
    elif first["type"] == "recursion_loop":
        location, problem = location[:2], _TOO_DEEP
    elif first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    else:
        wanted = {"model_type": "should hold 'key: value' entries", "tuple_type": "should be a list"}.get(
            first["type"], first["msg"].replace("Input should", "should").replace("Tuple should", "should")
        )
        problem = f"{wanted.split(', unable to')[0].split(' after validation')[0]}, found {shown(first['input'])}"
    raise fail(location, problem)


def describe_problem(location: Location, problem: str) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    return f"{field}: {problem}" if field else problem


def _known_keys(model: type[Settings], location: Location) -> set[str]:
    models = [model]
    for part in location:
        if isinstance(part, str):
            fields = [each.model_fields[part] for each in models if part in each.model_fields]
            models = [inner for field in fields for inner in _settings_in(field.annotation)]
    return {key for each in models for key in each.model_fields}


def _settings_in(annotation: Any) -> Iterator[type[Settings]]:
    if get_args(annotation):
        for argument in get_args(annotation):
            yield from _settings_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
