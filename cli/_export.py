"""`varhouse export`."""

import signal
import sys
from pathlib import Path
from typing import Any

from click import argument, command, option

from .. import loader
from ..loader.progress import progress_bar
from ..tensor.records import spec_to_json
from ._assignments import parse_assignments
from ._options import (
    SOURCE_HELP,
    choice_options,
    json_option,
    open_source,
    role_option,
    source_options,
)
from ._output import counted, format_bytes, print_json, print_table, printable

Texts = tuple[str, ...]


@command(epilog=SOURCE_HELP)
@argument("location", metavar="SOURCE")
@argument("out", type=Path)
@option("--set", "values", multiple=True, metavar="NAME=VALUE|FILE.npy", help="Give a new value.")
@choice_options
@role_option
@option("--cast", metavar="DTYPE", help="Round float variables to this type.")
@option("--dry-run", is_flag=True, help="Check the edits and list the result; write nothing.")
@json_option
@source_options
def export(
    location: str,
    out: Path,
    values: Texts,
    only: Texts,
    skip: Texts,
    roles: Texts,
    rename: list[tuple[str, str]],
    cast: str | None,
    dry_run: bool,
    as_json: bool,
    **opening: Any,
) -> None:
    """Write a model out, with edits, in the format that OUT's suffix says.

    .safetensors, .h5 and .npz are one file, and .ckpt is a checkpoint's prefix. With no suffix, OUT
    is a folder: a SavedModel if the source has a graph, else a checkpoint. .tar packs that folder.
    The edits but --cast can be repeated, and they go by the names in SOURCE.
    """
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So as to clean up.
    with (
        open_source(location, **opening) as source,
        progress_bar("Writing", 0 if dry_run else source.variables.nbytes) as advance,
    ):
        done = loader.save(
            source,
            out.expanduser(),
            set=parse_assignments(values, source.variables),
            only=only,
            skip=skip,
            roles=roles,
            rename=rename,
            cast=cast,
            dry_run=dry_run,
            progress=advance,
        )
    if as_json:
        variables = [
            {
                "name": info.name,
                "from": origin,
                **spec_to_json(info.spec),
                "set": origin in done.changed,
            }
            for origin, info in done.variables.items()
        ]
        result = {"path": str(out), "format": done.format, "dry_run": dry_run}
        print_json(result | {"variables": variables})
        return
    if dry_run:
        print_table(
            (
                origin if info.name == origin else f"{origin} -> {info.name}",
                info.spec,
                "set" if origin in done.changed else "",
            )
            for origin, info in done.variables.items()
        )
    size = format_bytes(sum(info.nbytes for info in done.variables.values()))
    what = f"{counted(len(done.variables), 'variable')} ({size}) to {out} as {done.format}"
    print(printable(f"{'Would write' if dry_run else 'Wrote'} {what}"))
