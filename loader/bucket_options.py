"""The options after a bucket's URL, sorted for obstore, which panics at a misplaced one."""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

_OF_THE_CLIENT = re.compile(
    r"(?:aws_|google_|azure_)?(allow_(?:http|invalid_certificates)|default_content_type"
    r"|(?:connect_|read_)?timeout|(?:http[12]|pool|proxy)_\w+|randomize_addresses|user_agent)"
)


class BucketOptions(NamedTuple):
    """obstore's `config` and its `client_options`."""

    store: Any
    client: Any

    @staticmethod
    def of(query: str, defaults: dict[str, str] | None = None) -> "BucketOptions":
        options = BucketOptions({}, {})
        # A plus is part of many a secret, and never means a space here.
        for name, value in [*(defaults or {}).items(), *parse_qsl(query.replace("+", "%2B"))]:
            if found := _OF_THE_CLIENT.fullmatch(name.lower()):
                options.client[found[1]] = value
            else:
                options.store[name] = value
        return options
