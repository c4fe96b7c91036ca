"""A process that starts, gives one reply and prints its memory. Each runner imports only what it needs."""

import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from conversation.model.device import compute_dtype, pick_device

MESSAGE = "I can't stop procrastinating."
NEW_TOKENS = 8


class Memory(NamedTuple):
    """In bytes: of the GPU where one is in use, else of this process."""

    now: int
    peak: int


def memory_in_use() -> Memory:
    if torch.cuda.is_initialized():
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    own, status = psutil.Process().memory_info(), Path("/proc/self/status")
    # On Linux, getrusage starts from the peak of the parent process.
    if status.exists() and (match := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return Memory(own.rss, 1024 * int(match[1]))
    if sys.platform == "win32":
        return Memory(own.rss, own.peak_wset)
    import resource  # Windows has none

    return Memory(own.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def load_in_floats(model: str, dtype: torch.dtype, **source: Any) -> Any:
    """By transformers alone."""
    import transformers

    key = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    where = "auto" if pick_device().type == "cuda" else "cpu"
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, device_map=where, **{key: dtype}, **source
    )


def _conversation(settings: dict[str, Any]) -> Memory:
    from conversation import EndpointHandler

    handler = EndpointHandler(**settings)
    handler({"inputs": MESSAGE, "parameters": {"max_new_tokens": NEW_TOKENS}})
    return memory_in_use()


def _transformers(settings: dict[str, Any]) -> Memory:
    from transformers import AutoTokenizer

    torch.set_num_threads(settings["threads"])
    source = {"revision": settings["revision"], "trust_remote_code": settings["trust_remote_code"]}
    tokenizer = AutoTokenizer.from_pretrained(settings["model"], **source)
    model = load_in_floats(settings["model"], compute_dtype(pick_device()), **source)
    model.generate(**tokenizer(MESSAGE, return_tensors="pt").to(model.device), max_new_tokens=NEW_TOKENS)
    return memory_in_use()


if __name__ == "__main__":
    memory = (_transformers if sys.argv[1] == "transformers" else _conversation)(json.load(sys.stdin))
    print(json.dumps(memory), flush=True)
