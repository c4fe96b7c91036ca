"""Which instances a model fits, and what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoModelForCausalLM

from conversation.deploy.hub import Account
from conversation.errors import InputError, ModelError, suggestion
from conversation.model.files import find_model
from conversation.settings import Settings

GB = 10**9

_RUNTIME_BYTES = 2 * GB  # the CUDA context, graphs and activations
_LONG_CHAT_TOKENS = 8192


@dataclass(frozen=True)
class Instance:
    type: str
    size: str
    memory: float  # in GB
    price: float  # dollars an hour for each replica
    accelerator: str = "gpu"

    @property
    def name(self) -> str:
        return f"{self.type}-{self.size}"


LISTED_ON = "AWS, August 2026"
LISTED = (
    Instance("nvidia-t4", "x1", 16, 0.50),
    Instance("nvidia-l4", "x1", 24, 0.80),
    Instance("nvidia-a10g", "x1", 24, 1.00),
    Instance("nvidia-l40s", "x1", 48, 1.80),
    Instance("nvidia-a100", "x1", 80, 2.50),
    Instance("nvidia-h200", "x1", 141, 5.00),
)


def instances_on_offer(account: Account) -> Sequence[Instance]:
    """Today's instances and prices, or our own list where the Hub client is too old to ask for them."""
    with account.trying_to("list the instances"):
        try:
            hardware = account.api.list_inference_endpoints_hardware(namespace=account.namespace)
        except (AttributeError, HfHubHTTPError):
            return LISTED
    return [
        Instance(offer.instance_type, offer.instance_size, memory, offer.price_per_hour, offer.accelerator)
        for offer in hardware
        if offer.accelerator in ("gpu", "cpu")
        and (memory := offer.gpu_memory_gb or offer.memory_gb)
        and not offer.deprecated
        and (offer.max_accelerators or not offer.reserved)
    ]


@dataclass(frozen=True)
class Footprint:
    """A model's needs on a GPU, in bytes."""

    weights: int
    per_token: int  # of the KV cache
    chat_tokens: int  # the least cache worth having

    @property
    def needed(self) -> int:
        return self.weights + _RUNTIME_BYTES + self.per_token * self.chat_tokens

    def fits(self, instance: Instance) -> bool:
        return self.needed <= instance.memory * GB

    def cache_tokens(self, instance: Instance) -> int | None:
        """None for a model that keeps no keys and values."""
        spare = instance.memory * GB - self.weights - _RUNTIME_BYTES
        return int(spare / self.per_token) if self.per_token else None


def footprint(settings: Settings) -> Footprint:
    """From the config alone: the model is built on the meta device, where weights take no memory."""
    files = find_model(settings.model, settings.revision, settings.trust_remote_code)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(files.config, trust_remote_code=files.trust_remote_code)
    except ValueError:
        raise ModelError(f"{files.name} is no causal language model: set `model` to one.") from None
    tables = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
    rounded = settings.quantization == "int8"
    weights = sum(
        weight.numel() * (1 if rounded and weight.dim() > 1 and id(weight) not in tables else 2)
        for weight in model.parameters()
    )
    config = files.config.get_text_config()
    per_token = 0
    if heads := getattr(config, "num_attention_heads", None):
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        per_token = 2 * 2 * config.num_hidden_layers * kv_heads * head_width  # keys and values, in 16 bits
    return Footprint(
        weights, per_token, settings.cache_tokens or min(files.context_length, _LONG_CHAT_TOKENS)
    )


def choose(asked: str | None, offered: Sequence[Instance], model: Footprint) -> Instance:
    """The instance asked for, or else the cheapest GPU that the model fits."""
    needs = f"The model needs about {model.needed / GB:.0f} GB"
    if asked is None:
        fitting = [instance for instance in offered if instance.accelerator == "gpu" and model.fits(instance)]
        if not fitting:
            raise ModelError(f"{needs}, more than any instance has: choose a smaller model.")
        return min(fitting, key=lambda instance: instance.price)
    named = {instance.name: instance for instance in offered}
    name = asked.strip().lower()
    found = [
        named[key] for key in (name, f"{name}-x1", f"nvidia-{name}", f"nvidia-{name}-x1") if key in named
    ]
    if not found:
        hint = suggestion(name, named) or " `conversation check` lists some."
        raise InputError(f"There is no instance '{asked}' on offer.{hint}")
    if not model.fits(found[0]):
        raise ModelError(f"{needs} and {found[0].name} has {found[0].memory:g}: give a larger --instance.")
    return found[0]
