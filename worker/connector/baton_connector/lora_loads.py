"""Lets vLLM survive a LoRA that its ranks refuse.

When a call fails on one rank, vLLM leaves the other ranks' replies unread. Each later call then
gets the reply to the one before it, and the engine dies at its next step.
"""

from typing import Any


def install(executor_class: Any) -> None:
    """Call it in the scheduler's process."""
    executor_class.add_lora = _add_on_every_rank


def _add_on_every_rank(executor: Any, lora_request: Any) -> bool:
    causes = executor.collective_rpc(_try_to_add, args=(lora_request,))
    for cause in causes:
        if cause is not None:
            executor.remove_lora(lora_request.lora_int_id)
            raise ValueError(cause)
    return True


def _try_to_add(worker: Any, lora_request: Any) -> str | None:
    """Runs on each rank, and returns the cause of a failure."""
    try:
        worker.add_lora(lora_request)
    except Exception as error:
        return str(error) or type(error).__name__
    return None
