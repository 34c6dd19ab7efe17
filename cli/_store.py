"""The commands that look after a store. They may run while a server uses it."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import argument, group, option

from ..loader.progress import progress_bar
from ..tensor import InvalidArgumentError, NotFoundError
from ._options import json_option, together
from ._output import counted, format_bytes, print_json, printable

if TYPE_CHECKING:
    from ..storage import Store


def _where(flag: str, *names: str, **details: Any) -> Any:
    """An option that has the same variable as the server's."""
    return option(flag, *names, envvar=f"VARHOUSE_{flag[2:].upper()}", show_envvar=True, **details)


_store_options = together(
    _where(
        "--store", "folder", type=Path, default="varhouse-data", metavar="DIR", help="Its folder."
    ),
    _where("--catalog", metavar="URL", help="postgresql://... of a shared store."),
    _where("--objects", metavar="URL", help="s3://... of a shared store."),
)


@group("store")
def commands() -> None:
    """Clean up, verify or back up a store."""


def _open(folder: Path, catalog: str | None, objects: str | None, **options: Any) -> "Store":
    from ..storage import Store
    from ..storage._sqlite import CATALOG_FILE

    if not catalog and not (folder.expanduser() / CATALOG_FILE).exists():
        raise NotFoundError(f"{folder} is no embedded store; name one with --store")
    return Store.open(folder, catalog=catalog, objects=objects, gc_interval=None, **options)


@commands.command()
@_store_options
@option("--keep-revisions", type=int, help="From now on, keep this many revisions of each version.")
@option("--keep-seconds", type=float, help="From now on, spare a superseded revision this long.")
@json_option
def gc(as_json: bool, **options: Any) -> None:
    """Remove expired revisions, and the files that only they used."""
    with _open(**options) as store:
        cleaned = store.gc()
    if as_json:
        return print_json(asdict(cleaned))
    files = f"{counted(cleaned.files, 'file')} ({format_bytes(cleaned.file_bytes)})"
    return print(f"removed {counted(cleaned.revisions, 'revision')} and {files}")


@commands.command()
@_store_options
@json_option
def verify(as_json: bool, **options: Any) -> None:
    """Check every stored value and file against its digest."""
    with _open(**options) as store:
        problems = store.verify()
    if as_json:
        print_json({"problems": problems})
    else:
        print(*map(printable, problems), counted(len(problems), "problem"), sep="\n")
    sys.exit(1 if problems else 0)


@commands.command()
@argument("destination", metavar="DEST")
@option("--to-objects", metavar="URL", help="s3://... for the files, when DEST is a catalog.")
@_store_options
def backup(destination: str, to_objects: str | None, **options: Any) -> None:
    """Copy the store as of one moment, history included.

    DEST is a new folder, or postgresql://... of a new shared store.
    """
    from tempfile import TemporaryDirectory

    from ..storage import Store

    if ("://" in destination) != bool(to_objects):
        raise InvalidArgumentError(
            "DEST is a folder, or a postgresql:// URL together with --to-objects s3://..."
        )
    with _open(**options) as store, progress_bar("Copying", None) as progress:
        if to_objects:
            # On the store's disk, and where no other process's clean-up will take it.
            scratch = store._catalog.files.scratch  # pyright: ignore[reportPrivateUsage]
            with (
                TemporaryDirectory(dir=scratch) as cache,
                Store.open(
                    cache, catalog=destination, objects=to_objects, gc_interval=None
                ) as copy,
            ):
                store.backup(copy, progress=progress)
        else:
            store.backup(destination, progress=progress)
    print("backed up")
