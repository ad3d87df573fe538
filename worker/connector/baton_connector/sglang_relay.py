"""Passes SGLang's loads and cached pages to the Baton worker, and its replies back.

It imports nothing of SGLang's.
"""

import itertools
import os
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from .link import Link

# The Baton worker knows a key by this many of its hex digits.
KEY_DIGITS = 32


def count_pages_to_load(request_id: str, keys: list[str]) -> int:
    """`keys` are those that SGLang lacks. The Baton worker names the last that it has in the request's id."""
    _tag, _, last_key = request_id.partition(":")
    starts = [key[:KEY_DIGITS] for key in keys]
    return starts.index(last_key) + 1 if last_key in starts else 0


class PageRelay:
    """Its methods take one of SGLang's transfers, and the event after which the GPU has left those pages."""

    def __init__(self, link: Link, page_size: int) -> None:
        self._link = link
        self._page_size = page_size
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[bool]] = {}
        self._unsent: queue.SimpleQueue[tuple[str, Any, Any, dict[str, Any]]] = queue.SimpleQueue()
        for work in (self._send_in_order, self._read_replies):
            threading.Thread(target=_run_or_abort, args=[work], daemon=True).start()

    def load(self, request_id: str, transfer: Any, ready: Any) -> Future[bool]:
        """Ends when the worker has stopped writing to the pages, and says whether it has filled all."""
        number, answer = self._expect_answer()
        fields = {"tag": request_id.partition(":")[0], "request_id": str(number)}
        self._unsent.put(("pages_wanted", transfer, ready, fields))
        return answer

    def pin(self, transfer: Any, ready: Any) -> Future[bool]:
        """Ends when the worker has stopped reading the pages, and those before them."""
        number, answer = self._expect_answer()
        self._unsent.put(("pages_cached", transfer, ready, {"pin": number}))
        return answer

    def tell(self, kind: str, **fields: Any) -> None:
        """Sends a message that is not about pages, on the one thread that writes to the link."""
        self._unsent.put((kind, None, None, fields))

    def await_answers(self) -> None:
        wait(list(self._unanswered.values()))

    def _expect_answer(self) -> tuple[int, Future[bool]]:
        answer: Future[bool] = Future()
        # Otherwise SGLang could cancel it, and reuse pages that the worker is writing to.
        answer.set_running_or_notify_cancel()
        number = next(self._numbers)
        self._unanswered[number] = answer
        return number, answer

    def _send_in_order(self) -> None:
        while True:
            kind, transfer, ready, fields = self._unsent.get()
            if transfer is None:
                self._link.send(kind, **fields)
                continue
            ready.synchronize()
            keys = [int(key[:KEY_DIGITS], 16) for key in transfer.keys]
            pages = [slot // self._page_size for slot in transfer.device_indices[:: self._page_size].tolist()]
            self._link.send(kind, keys=keys, pages=pages, **fields)

    def _read_replies(self) -> None:
        for message in self._link.listen():
            if loaded := message.get("loaded"):
                self._answer(int(loaded["request_id"]), not loaded["failed_blocks"])
            else:
                self._answer(message["released"]["pin"], True)

    def _answer(self, number: int, result: bool) -> None:
        self._unanswered[number].set_result(result)
        del self._unanswered[number]


def _run_or_abort(work: Callable[[], None]) -> None:
    """After a lost message, the worker would no longer know what each page holds."""
    try:
        work()
    except Exception:
        traceback.print_exc()
        os.abort()
