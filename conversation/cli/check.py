"""`conversation check`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Column, Table

from conversation.cli.terminal import out, printable, remark, warn
from conversation.settings import Settings


def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A bundle")],
    load: Annotated[bool, typer.Option(help="Load the model here, and send it requests")] = True,
) -> None:
    """Try a bundle as the platform would, and see what it costs to run."""
    from conversation.deploy.check import inspect_bundle, try_bundle

    settings = inspect_bundle(folder)
    out.print("The files and settings are sound, and requirements.txt leaves the image's packages alone.")
    _show_instances(settings)
    if not load:
        return
    remark("Loading the handler in a clean process.")
    trial = try_bundle(folder)
    out.print(f"It loaded in {trial.load_seconds:.0f} s, and answered a message, a follow-up and a batch.")
    out.print(printable(f"  {trial.result['debug_info']}: {trial.result['generated_text']}"))
    for warning in trial.result["warnings"]:
        warn(warning)
    out.print(f"Next: conversation deploy {folder}")


def _show_instances(settings: Settings) -> None:
    from conversation.deploy.hardware import GB, LISTED, LISTED_ON, footprint

    model = footprint(settings)
    out.print(f"It needs about {model.needed / GB:.1f} GB on a GPU, {model.weights / GB:.1f} GB for weights.")
    numbers = (Column(title, justify="right") for title in ("GB", "$ an hour", "Room for tokens"))
    table = Table("Instance", "Fits", *numbers, box=None, caption=f"Prices on {LISTED_ON}")
    for instance in LISTED:
        fits = model.fits(instance)
        room = f"{tokens:,}" if fits and (tokens := model.cache_tokens(instance)) else ""
        table.add_row(
            instance.name, "yes" if fits else "no", f"{instance.memory:g}", f"{instance.price:.2f}", room
        )
    out.print(table)
    if not any(map(model.fits, LISTED)):
        warn("It fits none of these: choose a smaller model, or deploy with an --instance of several GPUs.")
