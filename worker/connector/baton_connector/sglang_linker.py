"""The class that SGLang loads as its external linker, once in the scheduler of each rank.

Only a cache's first rank relays calls. All ranks have their pages at the same places, SGLang waits for the slowest,
and the Baton worker copies for all at once.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import sglang
from sglang.srt.disaggregation.kv_events import select_kv_publisher_dp_rank
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter, UnifiedCacheLinker
from sglang.srt.runtime_context import get_parallel

from .link import Link
from .sglang_relay import PageRelay, count_pages_to_load
from .sglang_room import RoomQueue
from .share import share_layers

# With the weights and the tensors' shapes, these decide a page's bytes.
FINGERPRINTED_ARGUMENTS = ("dtype", "quantization", "quantization_param_path", "json_model_override_args")


class Lookup(list[int]):
    """The lengths that can be loaded, as SGLang wants them, with the request that they are for."""

    def __init__(self, request_id: str, pages: int) -> None:
        super().__init__([pages] if pages else [])
        self.request_id = request_id


class BatonLinker(UnifiedCacheLinker):  # type: ignore[misc]
    # In the other mode, a load that fails aborts its request.
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    # So that a lookup can wait for room.
    prefetch_async_lookup = True

    def __init__(self, server_args: Any, params: Any, *, components: Any, forward_stream: Any, **_: Any) -> None:
        cache = params.token_to_kv_pool_allocator.get_kvcache()
        parallel = get_parallel()
        self.forward_stream = forward_stream
        self.pools = {PoolName.KV: cache}
        self.layer_done_counter = LayerWiseLoadCounter(0)
        self._params = params
        self._tree: Any = None
        self._room = RoomQueue(self._count_free_pages)

        # With data-parallel attention, the tensor-parallel ranks are divided among several caches.
        link = Link.connect(select_kv_publisher_dp_rank(parallel.attn_dp_size, parallel.attn_dp_rank, parallel.dp_rank))
        ranks = parallel.tp_size // parallel.attn_dp_size
        rank = parallel.tp_rank % ranks
        obstacle = find_obstacle(server_args, params, components, cache)
        self.publishes_inserted_kv = obstacle is None
        self._relay = None
        if rank == 0:
            link.send("engine", obstacle=obstacle, **describe_engine(server_args, params, cache, ranks))
            self._relay = PageRelay(link, params.page_size)
            report_lora_ids(params.kv_event_lora_names, self._relay)
        if obstacle is None:
            try:
                link.send("tensors", **describe_tensors(server_args, cache, rank))
            except Exception as error:
                link.send("unshared", cause=error)

    def lookup(self, rid: str, transfers: list[Any]) -> Lookup:
        return Lookup(rid, count_pages_to_load(rid, transfers[0].keys))

    def submit_lookup(self, rid: str, transfers: list[Any], peer_hint: str | None = None) -> Future[Any]:
        lookup = self.lookup(rid, transfers)
        return self._room.when_free(max(lookup, default=0), lookup)

    def select_prefetch_path(
        self, result: Any, _pages: int, prefetch_size: Any, _reduce: Any
    ) -> tuple[int, Callable[[list[Any]], Future[bool]]]:
        """Unlike `prefetch`, this can tell which request a load is for. Every rank gets the same `result`."""
        # A linker has no other way to the radix tree. The worker's probe comes here before any load does.
        self._tree = prefetch_size.__self__.cache
        self._room.note_allocation()

        def load(transfers: list[Any]) -> Future[bool]:
            if self._relay is None:
                return _done(True)
            return self._relay.load(result.request_id, transfers[0], self.record_transfer_ready())

        return max(result, default=0), load

    def publish_inserted_kv(self, transfers: list[Any]) -> Future[bool] | None:
        """Unlike `offload`, this is called for a prompt that was cached already, which a prefill must still lend."""
        return None if self._relay is None else self._relay.pin(transfers[0], self.record_transfer_ready())

    def reset(self) -> None:
        self._room.cancel_all()
        if self._relay is not None:
            self._relay.await_answers()

    close = reset

    def _count_free_pages(self) -> int:
        tokens = self._params.token_to_kv_pool_allocator.available_size() + self._tree.full_evictable_size()
        return int(tokens // self._params.page_size)

    # ---- What SGLang requires, but Baton does not use ----

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        return False

    def num_completed_offloads(self) -> int:
        return 0

    def pop_completed_offload(self) -> bool:
        return False

    def load(self, rid: str, transfers: list[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False


def report_lora_ids(names: Any, relay: PageRelay) -> None:
    """Page keys depend on an id that SGLang draws for each load of an adapter, and shows only to this table."""
    register = names.register

    def register_and_report(req: Any = None, lora_name: str | None = None, *, lora_id: str | None = None) -> None:
        register(req, lora_name, lora_id=lora_id)
        if lora_id is not None:
            relay.tell("lora_loaded", name=lora_name, id=lora_id)

    names.register = register_and_report


def find_obstacle(server_args: Any, params: Any, components: Any, cache: Any) -> str | None:
    """Why a copy of a page would not be all the KV of just the tokens that name it."""
    if components != {ComponentType.FULL}:
        return "the model has sliding-window or recurrent layers"
    # Their subclasses keep more than these tensors.
    if type(cache) not in (MHATokenToKVPool, MLATokenToKVPool):
        return f"its cache is a {type(cache).__name__}"
    if getattr(cache, "k_scale_buffer", None) is not None:
        return "its cache has scales for each token"
    if server_args.speculative_algorithm is not None:
        return "it uses speculative decoding"
    if params.attn_cp_size > 1 or server_args.dcp_size > 1:
        return "it uses context parallelism"
    if server_args.enable_unified_memory:
        return "it moves pages within its memory"
    return None


def describe_engine(server_args: Any, params: Any, cache: Any, ranks: int) -> dict[str, Any]:
    kind = "mla_attention" if isinstance(cache, MLATokenToKVPool) else "full_attention"
    arguments = [getattr(server_args, name) for name in FINGERPRINTED_ARGUMENTS]
    return {
        "groups": [{"kind": kind, "block_size": params.page_size}],
        # The first page is for padding.
        "blocks": cache.size // params.page_size + 1,
        "ranks": ranks,
        "tensor_ranks": ranks,
        "pid": os.getpid(),
        # It gives no sign of life between a prompt's chunks.
        "tokens_per_step": cache.size,
        "fingerprint": [sglang.__version__, cache.dtype, *arguments],
    }


def describe_tensors(server_args: Any, cache: Any, rank: int) -> dict[str, Any]:
    is_mla = isinstance(cache, MLATokenToKVPool)
    layers, memories = share_layers(cache.kv_buffer if is_mla else [*cache.k_buffer, *cache.v_buffer])
    return {
        "rank": rank,
        "is_replica": is_mla and rank > 0,
        "layers": layers,
        "backends": [str(server_args.attention_backend)],
        "memories": memories,
    }


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
