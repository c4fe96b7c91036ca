"""Who the bot is."""

from conversation.personas.library import PersonaLibrary
from conversation.personas.persona import Persona
from conversation.personas.script import greetings_for, script_for

__all__ = ["Persona", "PersonaLibrary", "greetings_for", "script_for"]
