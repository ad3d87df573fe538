"""The class that vLLM loads, once in its scheduler and once in each of its workers."""

from dataclasses import dataclass
from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from . import describe, lora_loads
from .groups import Group
from .link import Link
from .relay import EndedLoads, Relay


@dataclass
class StepMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """The scheduler's half hears of ended loads, but vLLM asks the workers' half for them."""

    ended_loads: EndedLoads


class BatonConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = vllm_config
        self._link = Link.connect(getattr(vllm_config.parallel_config, "data_parallel_index", 0))
        self._ended_loads = EndedLoads()
        if role == KVConnectorRole.SCHEDULER:
            engine = describe.engine(vllm_config, kv_cache_config)
            groups = [Group(index, **group) for index, group in enumerate(engine["groups"])]
            self._relay = Relay(self._link, groups)
            self._link.send("engine", **engine)
            if vllm_config.lora_config is not None:
                from vllm.v1.executor.abstract import Executor

                lora_loads.install(Executor)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Legacy IPC rules out vLLM's extensible cache, which can use up to 8% more of a GPU."""
        if kv_transfer_config.get_from_extra_config("moves_blocks", True):
            return KVCacheAccess.LEGACY_IPC
        return KVCacheAccess.IN_PROCESS

    @property
    def requires_kv_delivery(self) -> bool:
        """Whatever a hand-over does not bring is computed."""
        return False

    # ---- In the scheduler ----

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._relay.cache_manager = kv_cache_manager

    def on_new_request(self, request: Any) -> None:
        self._relay.track(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._relay.count_tokens_to_load(request, num_computed_tokens)
        is_asynchronous = tokens > 0
        return tokens, is_asynchronous

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._relay.note_allocation(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        return StepMetadata(self._relay.note_step(scheduler_output.num_scheduled_tokens))

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._relay.note_finish(request)
        return False, None

    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        """Keeps vLLM stepping while blocks are pinned, since releases are read only in a step."""
        return self._relay.has_pins()

    # ---- In each worker. The Baton worker does the copying, so no step waits for one. ----

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._config.cache_config.enable_extensible_kv_cache:
            self._link.send("unasked")
            return
        try:
            self._link.send("tensors", **describe.tensors(self._config, self._kv_cache_config, kv_caches))
        except Exception as error:
            self._link.send("unshared", cause=error)

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._ended_loads.request_ids |= connector_metadata.ended_loads.request_ids
        self._ended_loads.failed_request_ids |= connector_metadata.ended_loads.failed_request_ids
        self._ended_loads.failed_blocks |= connector_metadata.ended_loads.failed_blocks

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = KVConnectorTransferResults(
            finished_recving=self._ended_loads.request_ids,
            failed_recving=self._ended_loads.failed_request_ids,
        )
        self._ended_loads.request_ids = set()
        self._ended_loads.failed_request_ids = set()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed = self._ended_loads.failed_blocks
        self._ended_loads.failed_blocks = set()
        return failed

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, *args: Any, **kwargs: Any) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self, *args: Any, **kwargs: Any) -> None:
        pass
