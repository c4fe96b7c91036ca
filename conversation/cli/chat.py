"""`conversation chat`: sets a chat up from the flags."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conversation import textfiles
from conversation.cli.options import with_settings
from conversation.cli.replies import Facts, Seed, Temperature, UserName
from conversation.cli.terminal import warn
from conversation.errors import InputError
from conversation.saved_chats import SavedChat, read_chat
from conversation.settings import Limits, Settings
from conversation.types import Message

if TYPE_CHECKING:
    from conversation.personas import Persona

# The settings that a request can carry to a bot behind a URL.
_SENT = {"max_new_tokens", "history_tokens", "recall_tokens"}


@with_settings
def chat(
    settings: Settings,
    url: Annotated[
        str | None, typer.Option(help="Talk to a deployed bot; --api-key gives its token or key")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Keep the chat in this new file", metavar="FILE")] = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with a saved chat", metavar="FILE")] = None,
    greeting: Annotated[int, typer.Option(help="Which of the persona's greetings to open with", min=1)] = 1,
    user_name: UserName = None,
    facts: Facts = None,
    temperature: Temperature = None,
    seed: Seed = None,
) -> None:
    """Talk to the bot. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from conversation.cli.bots import Bot, LocalBot, RemoteBot, local_persona
    from conversation.cli.session import Session, check_new_file

    if save and save != resume:
        check_new_file(save)
    saved = read_chat(resume, settings) if resume else SavedChat(None, ())
    parameters: dict[str, Any] = {
        "user_name": user_name,
        "facts": facts,
        "temperature": temperature,
        "seed": seed,
    }
    name, persona = (_remote_persona if url else local_persona)(settings, saved.persona)
    messages = saved.messages or _opening(persona, user_name, greeting)
    bot: Bot
    if url:
        token = settings.api_key.get_secret_value() if settings.api_key else None
        inline = persona.model_dump(mode="json", exclude_defaults=True) if persona else None
        bot = RemoteBot(url, token, parameters | _sent_settings(settings) | {"persona": inline or name})
    else:
        bot = LocalBot(settings, parameters | {"persona": name})
    speaker = (persona and (persona.nickname or persona.name)) or name
    with closing(bot):
        session = Session(
            bot, SavedChat(name, messages), "Bot" if speaker in (None, "none") else speaker, save or resume
        )
        if not session.run():
            raise typer.Exit(1)


def _remote_persona(settings: Settings, saved: str | None) -> tuple[str | None, "Persona | None"]:
    """A file is read here and sent along. A name is the remote bot's to know."""
    from conversation.cli.bots import local_persona

    if "persona" not in settings.model_fields_set:
        return saved, None
    if settings.persona_dir or textfiles.is_file(textfiles.expanded(settings.persona)):
        return local_persona(settings, None)
    return settings.persona, None


def _sent_settings(settings: Settings) -> dict[str, Any]:
    used = {*_SENT, *Limits.model_fields, "persona", "persona_dir", "api_key"}
    if unused := settings.model_dump(exclude=used, exclude_defaults=True):
        warn(f"With --url the remote bot's own settings count, and not: {', '.join(unused)}.")
    return settings.model_dump(include=_SENT, exclude_unset=True)


def _opening(persona: "Persona | None", user_name: str | None, number: int) -> tuple[Message, ...]:
    from conversation.personas import greetings_for

    greetings = greetings_for(persona, user_name) if persona else ("",)
    if number > len(greetings):
        raise InputError(f"--greeting can be at most {len(greetings)} for this persona.")
    return (Message("assistant", greetings[number - 1]),) if greetings[number - 1] else ()
