"""The fused engine: our own forward pass under continuous batching, with a paged KV cache."""

from conversation.engine.drafts import StepCost
from conversation.engine.interface import EngineOptions
from conversation.engine.pages import PagePool
from conversation.engine.runner import Runner
from conversation.engine.scheduler import Policy, Scheduler
from conversation.engine.sizing import Capacity, plan_capacity
from conversation.engine.states import StatePool
from conversation.engine.thread import ThreadedEngine
from conversation.errors import ModelError
from conversation.kernels.operands import PAGE_TOKENS, pages_for
from conversation.model.device import dtype_name
from conversation.model.interface import FusedModel, Profile
from conversation.types import EngineInfo

# A draft keeps the host from working ahead, so a GPU stands still for about this long.
_HOST_TURN_SECONDS = 0.0005
_UNGRAPHED_GPU_COST = StepCost({2: 1.2, 16: 1.35}, drafting=0.15)
_CPU_INT8_COST = StepCost({2: 1.1, 4: 1.35, 5: 1.6, 8: 2.1, 16: 3.7})  # the kernels take four rows at a time
_CPU_FP32_COST = StepCost({2: 2.0, 3: 2.6, 16: 3.2})


class FusedEngine(ThreadedEngine):
    """`overlap` lets the host work a step ahead of the device. It pays on a GPU, where it is the default."""

    def __init__(
        self,
        model: FusedModel,
        options: EngineOptions,
        warnings: tuple[str, ...] = (),
        *,
        overlap: bool | None = None,
    ) -> None:
        spec, on_gpu = model.spec, model.device.type == "cuda"
        token_bytes = model.page_bytes // PAGE_TOKENS
        capacity = plan_capacity(
            model.device, token_bytes, spec.context_length, spec.vocab_size, options, spec.state_bytes
        )
        _check(capacity)
        pool = PagePool(pages_for(capacity.tokens), pages_for(capacity.kept_tokens))
        context_length = min(spec.context_length, pool.size * PAGE_TOKENS)
        profile = model.allocate(pool.size, capacity.max_batch, capacity.states)
        info = EngineInfo(
            engine="fused",
            quantization=options.quantization,
            dtype=dtype_name(model.dtype),
            device=model.device.type,
            context_length=context_length,
            vocab_size=spec.vocab_size,
            max_batch=capacity.max_batch,
            weight_bytes=model.weight_bytes,
            warnings=(*warnings, *profile.warnings),
        )
        policy = _policy(on_gpu, capacity.max_batch, options, profile, spec.short_length)
        states = StatePool(capacity.states, options.prefix_cache) if capacity.states else None
        scheduler = Scheduler(pool, policy, states)
        super().__init__(
            info, Runner(model, scheduler, on_gpu if overlap is None else overlap, profile.sampler)
        )


def _check(capacity: Capacity) -> None:
    if capacity.tokens < PAGE_TOKENS:
        raise ModelError("The model leaves no memory for its KV cache: choose a smaller `model`.")
    if capacity.tokens > capacity.affordable_tokens:
        raise ModelError(
            f"A KV cache of {capacity.tokens} tokens doesn't fit in the free memory: "
            f"set `cache_tokens` below {capacity.affordable_tokens}."
        )


def _policy(
    on_gpu: bool, max_batch: int, options: EngineOptions, profile: Profile, short_length: int | None
) -> Policy:
    return Policy(
        max_batch=max_batch,
        chunk_tokens=2048 if on_gpu else 256,
        shared_chunk_tokens=1024 if on_gpu else 64,
        prefix_cache=options.prefix_cache,
        draft_cost=_draft_cost(on_gpu, options, profile) if options.speculation else None,
        short_length=short_length,
        clears_the_way=not on_gpu,
        chunk_pairs=None if on_gpu else 256 * 1024,
    )


def _draft_cost(on_gpu: bool, options: EngineOptions, profile: Profile) -> StepCost:
    if seconds := profile.step_seconds:
        # Rounded, so that one machine drafts alike at each start.
        costs = {rows: round(each / seconds[1], 1) for rows, each in sorted(seconds.items()) if rows > 1}
        return StepCost(costs, round(_HOST_TURN_SECONDS / seconds[1], 1))
    if on_gpu:
        return _UNGRAPHED_GPU_COST
    return _CPU_INT8_COST if options.quantization == "int8" else _CPU_FP32_COST
