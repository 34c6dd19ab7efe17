"""Read TensorFlow Serving's configuration files, which are protobufs as text."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format

from ..predict.door import new_message
from ..tensor import InvalidArgumentError

_MAX_FILE_LENGTH = 16 << 20


def read_message(kind: str, file: Path) -> Any:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MAX_FILE_LENGTH + 1)
        if len(text) > _MAX_FILE_LENGTH:
            raise ValueError(f"it passes the limit of {_MAX_FILE_LENGTH} characters")
        return text_format.Parse(text, new_message(kind))
    except (text_format.ParseError, ValueError) as error:
        why = str(error).replace("varhouse.tf.", "")[:400]
        raise InvalidArgumentError(
            f"{file} is no {kind} in protobuf's text format, saved as UTF-8: {why}"
        ) from None
