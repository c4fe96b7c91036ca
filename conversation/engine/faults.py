"""Turns what goes wrong in an engine into errors that are fit for a caller."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from conversation.errors import ConversationError, EngineError, ModelError

logger = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU allocator, cuBLAS and Triton raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def fitting(model: str) -> Iterator[None]:
    """Around a start, whose estimate of the memory it needs can be too low."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            f"The model {model} ran out of memory as it loaded: "
            "choose a smaller `model`, or lower `cache_tokens` or `max_batch`."
        ) from None


def step_failure(error: Exception) -> EngineError:
    """For a fault in the model, which sees only ids, so that its message is safe to log."""
    if is_out_of_memory(error):
        logger.error("A step ran out of memory, also when it was tried again with less.")
        return EngineError(
            "The device ran out of memory: send a shorter prompt, or lower `max_batch` or `cache_tokens`."
        )
    logger.error("A step of the model failed.", exc_info=error)
    return EngineError(
        f"The model failed ({type(error).__name__}): try again, and see the log for the cause."
    )


def job_failure(error: Exception) -> Exception:
    """For a fault in a listener or a constraint. Its message may hold a user's text, so it is left out."""
    if isinstance(error, ConversationError):
        return error
    kind = type(error).__name__
    logger.error("A reply failed with %s at:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return EngineError(f"The reply failed ({kind}): try again, and see the log for the place.")


def not_finite(dtype: str) -> EngineError:
    cure = "use a GPU with bfloat16" if dtype == "float16" else "check its weights"
    return EngineError(
        f"The model gave NaN or infinite logits in {dtype}: {cure}, or try another `quantization`."
    )


def recover_device() -> None:
    """Frees what a failed step left. Raises if the fault is one that CUDA never recovers from."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
