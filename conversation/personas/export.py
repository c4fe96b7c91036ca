"""Writes a persona as our TOML. Only the command line needs it, so the handler never imports it."""

import tomli_w

from conversation.personas.persona import PERSONA_FORMAT, Persona


def to_toml(persona: Persona) -> str:
    fields = persona.model_dump(mode="json", exclude_defaults=True)
    return tomli_w.dumps({"format": PERSONA_FORMAT, **fields}, multiline_strings=True)
