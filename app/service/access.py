"""Who may do what: roles by bearer token."""

import hashlib
import hmac
import re
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from pydantic import SecretStr

from ...tensor import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError
from .._settings import Role, Settings

_ROLES: tuple[Role, ...] = get_args(Role)
_RANKS: dict[str, int] = {"none": -1} | {role: rank for rank, role in enumerate(_ROLES)}
_TOKEN = re.compile(r"[!-~]+")


class Caller(NamedTuple):
    """What a transport knows of who sent a request. `is_local` means a loopback connection."""

    authorization: str | None
    is_local: bool


class Grant(NamedTuple):
    """The highest role that a caller has, and whether it showed a token."""

    role: Role | Literal["none"]
    has_token: bool

    def includes(self, role: Role) -> bool:
        return _RANKS[self.role] >= _RANKS[role]


class Access:
    """The tokens of one service, read when it starts. It never changes, so threads may share it."""

    def __init__(self, settings: Settings) -> None:
        # Hashes have one length, so comparing them reveals not even a token's.
        self._hashes: dict[Role, bytes] = {}
        for role in _ROLES:
            token = _read_token(settings, role)
            if token is not None:
                self._hashes[role] = _hash(token)
        self._remote = Grant(settings.anonymous or "predict", has_token=False)
        # `host` alone is not trusted, since another server may run the app on any address.
        is_open = settings.on_loopback and not self._hashes and settings.anonymous is None
        self._local = Grant("admin", has_token=False) if is_open else self._remote

    def identify(self, caller: Caller) -> Grant:
        anonymous = self._local if caller.is_local else self._remote
        # With no token set, one that a client sends out of habit is no reason to refuse it.
        if not caller.authorization or not self._hashes:
            return anonymous
        scheme, _, token = caller.authorization.partition(" ")
        sent = _hash(token.strip())
        roles: list[Role] = [
            role for role, known in self._hashes.items() if hmac.compare_digest(known, sent)
        ]
        if scheme.lower() != "bearer" or not roles:
            raise UnauthenticatedError(
                "the token is unknown; send one of the server's as `Authorization: Bearer TOKEN`"
            )
        highest = roles[-1]
        return Grant(anonymous.role if anonymous.includes(highest) else highest, has_token=True)

    def require(self, needed: Role, grant: Grant) -> None:
        if grant.includes(needed):
            return
        if any(_RANKS[role] >= _RANKS[needed] for role in self._hashes):
            remedy = "send such a token as `Authorization: Bearer TOKEN`"
        else:
            remedy = (
                f"the server has no such token; start it with VARHOUSE_{needed.upper()}_TOKEN set, "
                "and send that as `Authorization: Bearer TOKEN`"
            )
        if grant.has_token:
            raise PermissionDeniedError(
                f"this needs the {needed} role, found a token of the {grant.role} role; {remedy}"
            )
        raise UnauthenticatedError(f"this needs the {needed} role, found no token; {remedy}")


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read_token(settings: Settings, role: Role) -> str | None:
    secret: SecretStr | None = getattr(settings, f"{role}_token")
    file: Path | None = getattr(settings, f"{role}_token_file")
    variable = f"VARHOUSE_{role.upper()}_TOKEN"
    if secret and file:
        raise InvalidArgumentError(f"found both {variable} and {variable}_FILE; set one of them")
    if file:
        token = file.read_text("utf-8-sig", "replace").strip()
    elif secret:
        token = secret.get_secret_value().strip()
    else:
        return None
    if not _TOKEN.fullmatch(token):
        raise InvalidArgumentError(
            f"expected one word of printable ASCII in {file or variable}; make a token with "
            "`openssl rand -hex 32`"
        )
    return token
