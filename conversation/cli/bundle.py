"""`conversation bundle`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from conversation.cli.options import with_settings
from conversation.cli.terminal import out, printable, warn
from conversation.settings import Settings

WeightsFlag = Annotated[
    Literal["hub", "copy", "int8"],
    typer.Option(help="Name the weights by Hub id, copy them in, or copy them in 8-bit"),
]


@with_settings
def bundle(
    settings: Settings,
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty folder, or an earlier bundle")
    ],
    weights: WeightsFlag = "hub",
    force: Annotated[bool, typer.Option("--force", help="Overwrite your edits to an earlier bundle")] = False,
) -> None:
    """Write the repo that Inference Endpoints loads."""
    from conversation.deploy.bundle import write_bundle

    written = write_bundle(folder, settings, weights, force)
    out.print(f"Wrote {folder}, with these settings:")
    for name, value in written.settings.items():
        out.print(printable(f"  {name} = {value}"))
    for note in written.notes:
        warn(note)
    out.print(f"Next: conversation check {folder}")
