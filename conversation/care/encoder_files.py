"""Finds care's encoder in a folder, in the Hub's cache or on the Hub."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from conversation import textfiles
from conversation.errors import ModelError

ENCODER = "intfloat/e5-small-v2"
_REVISION = "ffb93f3bd4047442299a41ebb6fa998a38507c52"
_FILES = ("config.json", "tokenizer.json", "model.safetensors")


def find_encoder(model: str | None) -> Path:
    """The folder that holds the encoder. Once it is cached, the pinned one needs no network."""
    name = model or ENCODER
    folder = textfiles.expanded(name)
    if not folder.is_dir():
        revision = _REVISION if name == ENCODER else None
        try:
            folder = [Path(hf_hub_download(name, file, revision=revision)) for file in _FILES][-1].parent
        except Exception as error:  # the Hub client's network errors have no common root across its versions
            raise ModelError(
                f"Care's encoder {name} is no folder and could not be downloaded ({type(error).__name__}): "
                "check `care_model` and the network."
            ) from error
    for file in _FILES:
        if not (folder / file).is_file():
            raise ModelError(f"Care's encoder {name} has no {file}: set `care_model` to a copy of {ENCODER}.")
    return folder


def copy_encoder(folder: Path, model: str | None = None) -> None:
    """Puts the encoder in `folder`, which `care_model` can then name."""
    source = find_encoder(model)
    folder.mkdir(parents=True, exist_ok=True)
    if not folder.samefile(source):
        for file in _FILES:
            shutil.copyfile(source / file, folder / file)
