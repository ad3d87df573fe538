"""The scheduler's half of the connector. It reports what becomes of each request's blocks, and keeps the blocks
that it has reported from being reused until the Baton worker lets go of them."""

import time
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from .link import Link

PULSE_SECONDS = 0.25


@dataclass
class Loads(KVConnectorMetadata):  # type: ignore[misc]
    """The loads that have ended. vLLM wants to hear of them from the workers' half."""

    requests: set[str] = field(default_factory=set)
    failed_blocks: set[int] = field(default_factory=set)


@dataclass
class Followed:
    request: Any
    ticket: str
    # The prefix that the Baton worker expects to load, in tokens.
    promised: int
    wants_blocks: bool
    found: int = 0
    # A hit may be on a block that a step in flight has yet to write, so nothing counts until a step of its own ends.
    admitted_at: int | None = None
    reported_blocks: int = 0


class Relay:
    def __init__(self, link: Link, block_size: int) -> None:
        self.cache: Any = None
        self._link = link
        self._block_size = block_size
        self._followed: dict[str, Followed] = {}
        self._pins: dict[int, list[Any]] = {}
        self._pin_numbers = count()
        self._loading: set[str] = set()
        self._last_pulse = 0.0

    def follow(self, request: Any) -> None:
        if order := (request.kv_transfer_params or {}).get("baton"):
            self._followed[request.request_id] = Followed(request, **order)

    def match(self, request: Any, found: int) -> int:
        if not (followed := self._followed.get(request.request_id)):
            return 0
        followed.found = found
        return max(0, followed.promised - found)

    def allocated(self, request: Any, blocks: Any, external: int) -> None:
        if not (followed := self._followed.get(request.request_id)):
            return
        to_load = []
        # Under a MultiConnector, the external tokens may be another connector's.
        if external and followed.promised > followed.found:
            first = followed.found // self._block_size
            to_load = blocks.get_block_ids()[0][first : first + external // self._block_size]
            self._loading.add(request.request_id)
        followed.promised, followed.admitted_at = 0, None
        self._link.send(
            "allocated", ticket=followed.ticket, request=request.request_id, found=followed.found, to_load=to_load
        )

    def step(self, scheduled: dict[str, int]) -> Loads:
        for followed in filter(None, map(self._followed.get, scheduled)):
            if followed.admitted_at is None:
                followed.admitted_at = followed.request.num_computed_tokens
            self._report(followed)
        if time.monotonic() > self._last_pulse + PULSE_SECONDS:
            self._last_pulse = time.monotonic()
            self._link.send("pulse")
        loads = Loads()
        for message in self._link.receive() if self._pins or self._loading else ():
            if released := message.get("released"):
                self.cache.block_pool.free_blocks(reversed(self._pins.pop(released["pin"])))
            elif loaded := message.get("loaded"):
                self._loading.remove(loaded["request"])
                loads.requests.add(loaded["request"])
                loads.failed_blocks.update(loaded["failed_blocks"])
        return loads

    def finish(self, request: Any) -> None:
        if followed := self._followed.pop(request.request_id, None):
            self._report(followed)
            self._link.send("finished", ticket=followed.ticket)

    def has_pins(self) -> bool:
        return bool(self._pins)

    def _report(self, followed: Followed) -> None:
        request = followed.request
        if not followed.wants_blocks or followed.admitted_at is None:
            return
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        complete = min(computed, request.num_prompt_tokens) // self._block_size
        if computed > followed.admitted_at and complete > followed.reported_blocks:
            # The whole prefix, so that letting go keeps vLLM's order of eviction.
            blocks = list(self.cache.get_blocks(request.request_id).blocks[0][:complete])
            pin = next(self._pin_numbers)
            self.cache.block_pool.touch(blocks)
            self._pins[pin], followed.reported_blocks = blocks, complete
            self._link.send("computed", ticket=followed.ticket, pin=pin, blocks=[block.block_id for block in blocks])
