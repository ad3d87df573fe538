"""Plain PyTorch stand-ins for the native kernels that vLLM's CPU runner calls.

They cover text models: encoders, and decoders with full, sliding-window or linear attention, without speculation.
vLLM keeps each request's state in one row of its tables, and `rows` gives a batch's rows in order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _cpu_ops
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker

from . import linear_attention


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [16, *super().get_supported_head_sizes()]


class Worker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.compute_slot_mapping_kernel_impl = map_encoder_slots
        # vLLM would want a NUMA node for each data-parallel rank.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        linear_attention.install()
        super().__init__(vllm_config, *args, **kwargs)


def kernel(function: Callable[..., Any]) -> None:
    """Replaces vLLM's kernel of the same name."""
    assert hasattr(_cpu_ops, function.__name__), f"this vLLM has no {function.__name__}"
    setattr(_cpu_ops, function.__name__, function)


@dataclass
class Span:
    """One request's tokens among those of a batch."""

    # The request's position in the batch.
    index: int
    tokens: slice

    @property
    def length(self) -> int:
        return self.tokens.stop - self.tokens.start


def spans(starts: Tensor, requests: int) -> list[Span]:
    bounds = starts.tolist()
    return [Span(index, slice(bounds[index], bounds[index + 1])) for index in range(requests)]


def pages(key_half: Tensor) -> Tensor:
    """The layer as [block, head, token, key then value], vLLM's documented layout."""
    blocks, heads, block_size, head_size = key_half.shape
    shape = (blocks, heads, block_size, 2 * head_size)
    strides = (key_half.stride(0), key_half.stride(1), 2 * head_size, 1)
    return key_half.as_strided(shape, strides)


@kernel
def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    return None


@kernel
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, isa: str, **_: Any
) -> None:
    block_size = key_cache.shape[2]
    # Padding has a negative slot.
    real = (slots >= 0).nonzero().flatten()
    slots = slots[real]
    pages(key_cache)[slots // block_size, :, slots % block_size] = torch.cat((key[real], value[real]), -1)


@kernel
def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    s_aux: Tensor | None,
    **_: Any,
) -> None:
    assert alibi_slopes is None and not softcap and s_aux is None
    cache = pages(key_cache)
    block_size = key_cache.shape[2]
    for span in spans(query_start_loc, len(seq_lens)):
        if span.length == 0:
            continue
        context_length = int(seq_lens[span.index])
        window = sliding_window if sliding_window > 0 else context_length
        first_query = context_length - span.length
        visible = torch.arange(max(0, first_query - window + 1), context_length)
        cached = cache[block_table[span.index, visible // block_size].long(), :, visible % block_size]
        keys, values = cached.transpose(0, 1).float()[None].chunk(2, -1)
        distance = torch.arange(first_query, context_length)[:, None] - visible
        mask = (distance.abs() < window) & ((distance >= 0) | (not causal))
        queries = query[span.tokens].transpose(0, 1).float()[None]
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        output[span.tokens] = attended[0].transpose(0, 1)


@kernel
def gather_block_table_cpu(table: Tensor, out: Tensor, rows: Tensor, counts: Tensor, padded: int) -> None:
    for index, row in enumerate(rows.tolist()):
        out[index, : counts[row]] = table[row, : counts[row]]


@kernel
def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    is_enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if not is_enabled:
        return
    for span in spans(starts, len(rows)):
        own_positions = positions[span.tokens]
        blocks = table[int(rows[span.index]), own_positions // block_size].long()
        slots[span.tokens] = blocks * block_size + own_positions % block_size


def map_encoder_slots(starts: Tensor, positions: Tensor, table: Tensor, slots: Tensor, block_size: int) -> None:
    for span in spans(starts, len(table)):
        own_positions = positions[span.tokens]
        blocks = table[span.index, own_positions // block_size].long()
        slots[span.tokens] = blocks * block_size + own_positions % block_size


@kernel
def prepare_prefill_inputs_cpu(
    ids: Tensor, upcoming: Tensor, rows: Tensor, starts: Tensor, tokens: Tensor, prefill_lens: Tensor, computed: Tensor
) -> None:
    for span in spans(starts, len(rows)):
        row = int(rows[span.index])
        start = int(computed[row])
        prefill_length = int(prefill_lens[row])
        if start < prefill_length:
            end = start + span.length
            ids[span.tokens] = tokens[row, start:end]
            upcoming[0, row] = tokens[row, end] if end < prefill_length else 0


@kernel
def get_prompt_logprobs_token_ids_cpu(
    token_count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each of the batch's."""
    following = torch.zeros(token_count, dtype=torch.long)
    for span in spans(starts, len(rows)):
        row = int(rows[span.index])
        start = int(computed[row]) + 1
        following[span.tokens] = tokens[row, start : start + span.length]
    return following


@kernel
def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for span in spans(starts, len(rows)):
        start = int(computed[rows[span.index]])
        positions[span.tokens] = torch.arange(start, start + span.length)
        seq_lens[span.index] = start + span.length


@kernel
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    new_token_count: int,
) -> Tensor:
    """Returns the index of each request's last token, whose logits are sampled from."""
    assert logit_count == len(rows), "speculative decoding is not supported"
    for span in spans(starts, len(rows)):
        row = int(rows[span.index])
        if seq_lens[span.index] > prefill_lens[row]:
            ids[span.tokens.stop - 1] = last_sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[index, : sampled_counts[index]].tolist():
            last_sampled[row] = token
            tokens[row, lengths[row]] = token
            lengths[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1
        if starts is not None:
            computed[row] += starts[index + 1] - starts[index]
        computed[row] -= rejected_counts[index]


@kernel
def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_tokens: Tensor,
    *_: Any,
) -> None:
    """The penalties need no stand-in: vLLM's CPU runner has them in PyTorch."""
    for index, row in enumerate(rows.tolist()):
        assert allowed_counts[row] == 0, "allowed_token_ids is not supported"
        count = int(bias_counts[row])
        logits[index, bias_tokens[row, :count].long()] += biases[row, :count]
        if positions[index] + 1 < min_lengths[row]:
            stops = stop_tokens[row, : int(stop_counts[row])].long()
            without_stops = logits[index].index_fill(0, stops, -torch.inf)
            # Where a grammar allows nothing else, the answer ends.
            if not may_stop_early[row] or without_stops.max() > -torch.inf:
                logits[index] = without_stops


@kernel
def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    applies_temperature: bool,
    *_: Any,
) -> Tensor:
    picks = logits.argmax(-1)
    for index, row in enumerate(rows.tolist()):
        temperature = float(temperatures[row])
        if temperature == 0:
            continue
        scores = logits[index].float()
        if applies_temperature:
            scores = scores / temperature
        generator = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[index]))))
        picks[index] = torch.multinomial(scores.softmax(-1), 1, generator=generator)
    return picks
