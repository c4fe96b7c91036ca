"""A bundle's README: our model card, with the base model and its licence."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, metadata_load

from conversation.deploy.weights import fetch_papers
from conversation.model.files import ModelFiles

_LICENCE_KEYS = ("license", "license_name", "license_link")


def base_model(files: ModelFiles) -> dict[str, Any]:
    """The metadata in the base model's own card, if it has a readable one."""
    fetch_papers(files, ["README.md"])
    try:
        return metadata_load(files.folder / "README.md") or {}
    except Exception:  # no file, or any of YAML's many errors
        return {}


def readme(template: Path, files: ModelFiles, base: dict[str, Any]) -> str:
    card = ModelCard(template.read_text(encoding="utf-8"))
    for key in _LICENCE_KEYS:
        card.data[key] = base.get(key)
    card.data["base_model"] = files.name if files.commit else base.get("base_model")
    page = f"https://huggingface.co/{files.name}"
    if (link := base.get("license_link")) and "://" not in link:  # a file beside the base model's card
        card.data["license_link"] = f"{page}/blob/{files.commit}/{link}" if files.commit else f"model/{link}"
    model = f"[{files.name}]({page}) at `{files.commit}`" if files.commit else "the model in `model/`"
    licence = base.get("license_name") or base.get("license")
    terms = f"under its licence, `{licence}`" if licence else "whose licence was not found"
    card.text = f"{card.text.rstrip()}\n\n## This bundle\n\nIt runs {model}, {terms}.\n"
    return card.content
