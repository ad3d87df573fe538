"""Plain PyTorch stand-ins for the native kernels that vLLM's CPU runner calls.

Covers decoder-only text models with full or sliding-window attention; no speculation.
"""

import torch
import torch.nn.functional as F
from vllm import _cpu_ops
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        super().__init__(*args, **kwargs)


def kernel(fn):
    assert hasattr(_cpu_ops, fn.__name__), f"this vLLM has no {fn.__name__}"
    setattr(_cpu_ops, fn.__name__, fn)


def spans(rows, starts):
    """(batch position, state row, first token, one past the last token) of each request."""
    starts = starts.tolist()
    return [(i, row, starts[i], starts[i + 1]) for i, row in enumerate(rows.tolist())]


def pages(key_half):
    """The layer as [block, head, token, key then value], vLLM's documented layout."""
    n, h, b, d = key_half.shape
    return key_half.as_strided((n, h, b, 2 * d), (*key_half.stride()[:2], 2 * d, 1))


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    size = key_cache.shape[2]
    live = (slots >= 0).nonzero().flatten()
    slots = slots[live]
    pages(key_cache)[slots // size, :, slots % size] = torch.cat((key[live], value[live]), -1)


@kernel
def cpu_attention_with_kv_cache(
    *,
    query,
    key_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    **_,
):
    assert causal and alibi_slopes is None and not softcap and s_aux is None
    cache, size = pages(key_cache), key_cache.shape[2]
    for i, length, a, b in spans(seq_lens, query_start_loc):
        if a == b:
            continue
        first = max(0, length - (b - a) - sliding_window + 1) if sliding_window > 0 else 0
        seen = torch.arange(first, length)
        kv = cache[block_table[i, seen // size].long(), :, seen % size]
        k, v = kv.transpose(0, 1).float()[None].chunk(2, -1)
        age = torch.arange(length - (b - a), length)[:, None] - seen
        mask = (age >= 0) & (age < sliding_window) if sliding_window > 0 else age >= 0
        q = query[a:b].transpose(0, 1).float()[None]
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[a:b] = out[0].transpose(0, 1)


@kernel
def gather_block_table_cpu(table, out, rows, counts, padded):
    for i, row in enumerate(rows.tolist()):
        out[i, : counts[row]] = table[row, : counts[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, row, a, b in spans(rows, starts) if enabled else ():
        at = positions[a:b]
        slots[a:b] = table[row, at // size].long() * size + at % size


@kernel
def prepare_prefill_inputs_cpu(ids, upcoming, rows, starts, tokens, prefill_len, computed):
    for _, row, a, b in spans(rows, starts):
        done, total = int(computed[row]), int(prefill_len[row])
        if done < total:
            end = done + b - a
            ids[a:b] = tokens[row, done:end]
            upcoming[0, row] = tokens[row, end] if end < total else 0


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for i, row, a, b in spans(rows, starts):
        done = int(computed[row])
        positions[a:b] = torch.arange(done, done + b - a)
        seq_lens[i] = done + b - a


@kernel
def combine_sampled_and_draft_tokens_cpu(
    ids, rows, last, starts, seq_lens, prefill_len, drafts, cu_logits, num_logits, num_new
):
    assert num_logits == len(rows), "speculative decoding is not supported"
    for i, row, _, b in spans(rows, starts):
        if seq_lens[i] > prefill_len[row]:
            ids[b - 1] = last[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for i, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[i, : num_sampled[i]].tolist():
            last[row] = tokens[row, total[row]] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1
        computed[row] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


@kernel
def apply_logit_bias_cpu(
    logits, rows, positions, num_allowed, allowed, num_biases, bias_tokens, biases, min_lens, num_stops, *_
):
    """The penalties need no stand-in: vLLM's CPU runner has them in PyTorch."""
    for i, row in enumerate(rows.tolist()):
        assert num_allowed[row] == 0 and num_stops[row] == 0, "allowed_token_ids and min_tokens are not supported"
        count = int(num_biases[row])
        logits[i, bias_tokens[row, :count].long()] += biases[row, :count]


@kernel
def gumbel_sample_cpu(logits, rows, temperature, seeds, positions, apply_temperature, *_):
    picks = logits.argmax(-1)
    for i, row in enumerate(rows.tolist()):
        if (t := float(temperature[row])) > 0:
            rng = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[i]))))
            weights = (logits[i].float() / (t if apply_temperature else 1)).softmax(-1)
            picks[i] = torch.multinomial(weights, 1, generator=rng)
    return picks
