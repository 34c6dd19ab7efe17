"""The commands that change a served model, or show its history."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from click import argument, command, option

from ..loader.progress import busy_bar, progress_bar
from ..tensor import InvalidArgumentError, Operation
from ..tensor.replacing import frozen_copies, refuse, warn_of_unread
from ._assignments import parse_assignments
from ._options import (
    SOURCE_HELP,
    choice_options,
    json_option,
    open_source,
    part_options,
    source_options,
    url_options,
)
from ._output import counted, print_json, print_table

if TYPE_CHECKING:
    from ..client import RemoteModel

_URL_HELP = (
    "A URL is such as http://127.0.0.1:8501/v1/models/NAME, maybe followed by /versions/V or "
    "/labels/L."
)
_message = option("-m", "--message", default="", help="A note for the log.")
_if_revision = option("--if-revision", type=int, help="Only if this is still the newest revision.")
_set_label = option("--set-label", metavar="NAME", help="Pin this label to the new revision.")


def _model(
    url: str, token: str | None, ca_file: str | None
) -> "AbstractContextManager[RemoteModel]":
    from ..client.url import model_at

    return model_at(url, token, ca_file)


@command("set", epilog=_URL_HELP)
@argument("url")
@argument("assignments", nargs=-1, required=True, metavar="NAME=VALUE|FILE.npy...")
@part_options
@_message
@_if_revision
@_set_label
@url_options
def set_values(
    url: str,
    assignments: tuple[str, ...],
    slice: str | None,
    indices: str | None,
    token: str | None,
    ca_file: str | None,
    **options: Any,
) -> None:
    """Assign variables of a served model, all in one commit."""
    with _model(url, token, ca_file) as model:
        with model.snapshot() as current:
            values = parse_assignments(assignments, current.variables)
            names = [current.variables[name].name for name in values if name in current]
            refuse(frozen_copies(current, names))
            warn_of_unread(current, names)
        steps = [Operation("assign", n, v, slice=slice, indices=indices) for n, v in values.items()]
        with busy_bar("Sending", sum(getattr(value, "nbytes", 0) for value in values.values())):
            revision = model.commit(steps, **options)
    print(f"revision {revision}")


@command(epilog=f"{SOURCE_HELP} {_URL_HELP}")
@argument("source")
@argument("url")
@option("--new-version", is_flag=True, help="Upload it whole, as a new version.")
@choice_options
@_message
@_set_label
@source_options
def push(
    source: str,
    url: str,
    new_version: bool,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    rename: list[tuple[str, str]],
    message: str,
    set_label: str | None,
    **opening: Any,
) -> None:
    """Make a served model's variables equal a checkpoint's, sending only those that differ."""
    if new_version and (message or set_label):
        raise InvalidArgumentError("--new-version takes neither --message nor --set-label")
    if new_version and (only or skip or rename):
        raise InvalidArgumentError(
            "--new-version uploads the whole model, so it takes no --only, --skip or --rename; "
            "make those edits with `varhouse export` first"
        )
    with (
        open_source(source, **opening) as weights,
        _model(url, opening["token"], opening["ca_file"]) as model,
    ):
        total = weights.variables.nbytes
        with progress_bar("Uploading" if new_version else "Comparing", total) as progress:
            if new_version:
                result = f"version {model.add_version(weights, progress=progress)}"
            else:
                before = model.revisions(limit=1)[0].revision
                after = model.push(
                    weights,
                    message=message,
                    set_label=set_label,
                    progress=progress,
                    only=only,
                    skip=skip,
                    rename=rename,
                )
                changed = 0
                if after > before:
                    changed = model.revisions(before=after + 1, limit=1)[0].changed
                result = f"revision {after}: {counted(changed, 'variable')} changed"
    print(result)


@command(epilog=_URL_HELP)
@argument("url")
@option("-n", "--limit", default=100, show_default=True, help="How many revisions.")
@option("--before", type=int, help="Only those before this revision.")
@json_option
@url_options
def log(
    url: str, limit: int, before: int | None, as_json: bool, token: str | None, ca_file: str | None
) -> None:
    """List a served model's revisions, newest first."""
    with _model(url, token, ca_file) as model:
        revisions = model.revisions(before=before, limit=limit)
    if as_json:
        print_json([asdict(r) | {"time": r.time.isoformat()} for r in revisions])
        return
    rows: list[tuple[object, ...]] = [("REVISION", "TIME", "CHANGED", "MESSAGE")]
    for r in revisions:
        shown = 3 if sum(map(len, r.names[:3])) <= 40 else 1
        names = ", ".join(r.names[:shown])
        names += f" and {r.changed - shown:,} more" if r.changed > shown else ""
        time = f"{r.time.astimezone():%Y-%m-%d %H:%M:%S}"
        rows.append((r.revision, time, names or "nothing", r.message))
    print_table(rows, right=[0])


@command(epilog=_URL_HELP)
@argument("url")
@argument("revision", type=int, metavar="N")
@_message
@_if_revision
@url_options
def revert(url: str, revision: int, token: str | None, ca_file: str | None, **options: Any) -> None:
    """Commit a new revision that equals revision N."""
    with _model(url, token, ca_file) as model:
        print(f"revision {model.revert(revision, **options)}")


@command(epilog=_URL_HELP)
@argument("url")
@argument("name")
@option("--pin", is_flag=True, help="Pin the newest revision.")
@option("--remove", is_flag=True, help="Remove the label.")
@url_options
def label(
    url: str, name: str, pin: bool, remove: bool, token: str | None, ca_file: str | None
) -> None:
    """Make a label follow the URL's version, or pin the URL's ?revision=N."""
    from ..client.url import revision_at

    with revision_at(url, token, ca_file) as (model, revision):
        if remove:
            model.remove_label(name)
            print(f"removed label {name}")
        elif pin or revision is not None:
            with model.snapshot(revision) as pinned:
                model.set_label(name, revision=pinned.revision)
            print(f"label {name} pins revision {pinned.revision}")
        else:
            version = model.revisions(limit=1)[0].version
            model.set_label(name, version=version)
            print(f"label {name} follows version {version}")
