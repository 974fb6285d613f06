"""Reading TOML and JSON into checked values. An error names the file and the key."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from .command import Failure
from .files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Table(BaseModel):
    """A TOML table or a JSON object. Its keys have dashes where its fields have underscores."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, defer_build=True, alias_generator=lambda name: name.replace("_", "-")
    )


T = TypeVar("T", bound=Table)


def matching(pattern: str | re.Pattern[str], expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expected}")
        return text

    return AfterValidator(check)


Text = Annotated[str, matching(r"(?s).*\S.*", "a string that is not blank")]


def _describe(error: Any) -> str:
    key = "".join(f" no. {part + 1}" if isinstance(part, int) else f" `{part}`" for part in error["loc"])
    key = key.replace("` `", ".").strip() or "the file"
    if error["type"] in ("missing", "extra_forbidden"):
        return f"{key} is {'missing' if error['type'] == 'missing' else 'an unknown key'}"
    problem = (
        "should be a table" if error["type"] == "model_type" else re.sub("^(Input|Value error,) ", "", error["msg"])
    )
    return f"{key} {problem}" + ("" if isinstance(error["input"], dict) else f", got {error['input']!r:.80}")


def _checked(kind: type[T], values: object, where: object) -> T:
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        raise Failure(f"{where}: {'; '.join(map(_describe, failure.errors()[:5]))}") from None


def from_toml(kind: type[T], path: Path) -> T:
    try:
        return _checked(kind, tomllib.loads(read_text(path)), path)
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"{path} is not valid TOML: {error}") from None


def from_json(kind: type[T], data: bytes, where: object) -> T:
    try:
        return _checked(kind, json.loads(data), where)
    except (ValueError, RecursionError) as error:
        raise Failure(f"{where} is not valid JSON: {error}") from None
