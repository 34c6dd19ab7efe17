"""Read TensorFlow Serving's configuration files, which are protobufs as text."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format

from ..predict.door import new_message
from ..tensor import InvalidArgumentError

_MAX_FILE_LENGTH = 16 << 20


def read_message(kind: str, file: Path, *, is_secret: bool = False) -> Any:
    """The parser quotes the line at fault, so for a secret file only its place is reported."""
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MAX_FILE_LENGTH + 1)
        if len(text) > _MAX_FILE_LENGTH:
            raise ValueError(f"it passes the limit of {_MAX_FILE_LENGTH} characters")
        return text_format.Parse(text, new_message(kind))
    except (text_format.ParseError, ValueError) as error:
        why = str(error).replace("varhouse.tf.", "")[:400]
        if is_secret:
            why = (
                f"see line:column {why.partition(' ')[0]}"
                if why[:1].isdigit()
                else "it is unreadable"
            )
        raise InvalidArgumentError(
            f"{file} is no {kind} in protobuf's text format, saved as UTF-8: {why}"
        ) from None
