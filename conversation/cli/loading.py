"""Loads the bot, showing how far it has got."""

from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from conversation.cli.terminal import err, remark, show_logged_warnings
from conversation.settings import Settings

if TYPE_CHECKING:
    from conversation.chat import Chat


def load_chat(settings: Settings, *, load_engine: bool = True) -> "Chat":
    show_logged_warnings()
    if load_engine:
        remark(f"Loading {settings.model}…")
    # These take seconds, so the line above comes first.
    from huggingface_hub.utils import disable_progress_bars

    from conversation.chat import Chat

    if not err.is_terminal:
        disable_progress_bars()

    bar = Progress(
        SpinnerColumn(finished_text=""),
        TextColumn("{task.description}"),
        BarColumn(),
        TimeElapsedColumn(),
        console=err,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=None)

    def advance(done: int, total: int) -> None:
        # The bar waits for the first weight: until then the Hub client draws its own, for the download.
        bar.start()
        step = "Loading the weights" if done < total else "Preparing the engine"
        bar.update(task, description=step, completed=done, total=total + 1)

    try:
        return Chat(settings, progress=advance if err.is_terminal else None, load_engine=load_engine)
    finally:
        if bar.live.is_started:
            bar.stop()
