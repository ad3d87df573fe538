"""The socket to the Baton worker: one JSON object a line, each way. Nothing here waits for an answer."""

import json
import os
import socket
from typing import Any


class Link:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(os.environ["BATON_CONNECTOR_SOCKET"])
        self._unread = b""

    def send(self, kind: str, **fields: Any) -> None:
        self._socket.sendall(json.dumps({kind: fields}, default=str).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived."""
        try:
            self._unread += self._socket.recv(1 << 20, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]
