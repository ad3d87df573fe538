"""The scheduler's half of the connector.

It reports what becomes of each request's blocks, and pins the blocks that it has reported, so that
vLLM does not reuse them until the Baton worker releases them. It imports nothing of vLLM's.
"""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .link import Link

HEARTBEAT_SECONDS = 0.1
# Of vLLM's statuses, those in which a request waits only for room in the engine.
WAITING_STATUSES = ("WAITING", "PREEMPTED")


@dataclass
class EndedLoads:
    """Loads that the Baton worker has finished or given up."""

    request_ids: set[str] = field(default_factory=set)
    failed_blocks: set[int] = field(default_factory=set)


@dataclass
class TrackedRequest:
    request: Any
    # The Baton worker's name for the request.
    tag: str
    # The length of the prefix that the Baton worker expects to load.
    promised_tokens: int
    # Whether the Baton worker wants to copy the prompt's blocks once they are computed.
    wants_blocks: bool
    # The length of the prefix that vLLM found in its own cache.
    found_tokens: int = 0
    # A cache hit may be on a block that a step in flight has yet to write. So no block is reported
    # until one of the request's own steps has ended, which takes it past this count.
    tokens_at_admission: int | None = None
    reported_blocks: int = 0


class Relay:
    def __init__(self, link: Link, block_size: int, clock: Callable[[], float] = time.monotonic) -> None:
        # vLLM's KVCacheManager, which it hands over after the connector is built.
        self.cache_manager: Any = None
        self._link = link
        self._block_size = block_size
        self._clock = clock
        self._tracked: dict[str, TrackedRequest] = {}
        self._pins: dict[int, list[Any]] = {}
        self._pin_numbers = itertools.count()
        self._loading: set[str] = set()
        self._next_heartbeat = clock()
        self._has_scheduled_since_heartbeat = False

    def track(self, request: Any) -> None:
        instructions = (request.kv_transfer_params or {}).get("baton")
        if instructions:
            self._tracked[request.request_id] = TrackedRequest(request, **instructions)

    def count_tokens_to_load(self, request: Any, found_tokens: int) -> int:
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return 0
        tracked.found_tokens = found_tokens
        return max(0, tracked.promised_tokens - found_tokens)

    def note_allocation(self, request: Any, blocks: Any, external_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return
        to_load = []
        # Under a MultiConnector, the external tokens may be another connector's.
        if external_tokens > 0 and tracked.promised_tokens > tracked.found_tokens:
            first = tracked.found_tokens // self._block_size
            count = external_tokens // self._block_size
            only_group = blocks.get_block_ids()[0]
            to_load = only_group[first : first + count]
            self._loading.add(request.request_id)
        tracked.promised_tokens = 0
        tracked.tokens_at_admission = None
        self._link.send(
            "allocated",
            tag=tracked.tag,
            request_id=request.request_id,
            found_tokens=tracked.found_tokens,
            to_load=to_load,
        )

    def note_step(self, scheduled_ids: Iterable[str]) -> EndedLoads:
        """Called when a step has been scheduled, and before it runs."""
        for request_id in scheduled_ids:
            self._has_scheduled_since_heartbeat = True
            tracked = self._tracked.get(request_id)
            if tracked is None:
                continue
            if tracked.tokens_at_admission is None:
                tracked.tokens_at_admission = tracked.request.num_computed_tokens
            self._report_computed_blocks(tracked)
        self._send_heartbeat_if_due()
        return self._read_replies()

    def note_finish(self, request: Any) -> None:
        tracked = self._tracked.pop(request.request_id, None)
        if tracked is not None:
            self._report_computed_blocks(tracked)
            self._link.send("finished", tag=tracked.tag)

    def has_pins(self) -> bool:
        return bool(self._pins)

    def _send_heartbeat_if_due(self) -> None:
        now = self._clock()
        if now < self._next_heartbeat:
            return
        self._next_heartbeat = now + HEARTBEAT_SECONDS
        waiting = [tracked for tracked in self._tracked.values() if tracked.request.status.name in WAITING_STATUSES]
        self._link.send(
            "heartbeat",
            # One that has computed tokens has been loaded, and holds its blocks.
            waiting=[tracked.tag for tracked in waiting if tracked.request.num_computed_tokens == 0],
            is_blocked=bool(waiting) and not self._has_scheduled_since_heartbeat,
        )
        self._has_scheduled_since_heartbeat = False

    def _read_replies(self) -> EndedLoads:
        ended = EndedLoads()
        if not self._pins and not self._loading:
            return ended
        for message in self._link.receive():
            if released := message.get("released"):
                # Last block first, so that vLLM evicts the end of a prefix before its start.
                blocks = self._pins.pop(released["pin"])
                self.cache_manager.block_pool.free_blocks(reversed(blocks))
            elif loaded := message.get("loaded"):
                self._loading.remove(loaded["request_id"])
                ended.request_ids.add(loaded["request_id"])
                ended.failed_blocks.update(loaded["failed_blocks"])
        return ended

    def _report_computed_blocks(self, tracked: TrackedRequest) -> None:
        if not tracked.wants_blocks or tracked.tokens_at_admission is None:
            return
        request = tracked.request
        # vLLM counts tokens as computed from when it schedules them.
        written_tokens = request.num_computed_tokens - request.num_in_flight_tokens
        complete_blocks = min(written_tokens, request.num_prompt_tokens) // self._block_size
        if written_tokens <= tracked.tokens_at_admission or complete_blocks <= tracked.reported_blocks:
            return
        # The whole prefix is pinned, so that releasing it keeps vLLM's order of eviction.
        only_group = self.cache_manager.get_blocks(request.request_id).blocks[0]
        blocks = list(only_group[:complete_blocks])
        self.cache_manager.block_pool.touch(blocks)
        pin = next(self._pin_numbers)
        self._pins[pin] = blocks
        tracked.reported_blocks = complete_blocks
        self._link.send("computed", tag=tracked.tag, pin=pin, blocks=[block.block_id for block in blocks])
