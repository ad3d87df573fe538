"""The socket to the Baton worker: one JSON object per line, in each direction."""

import json
import os
import socket
from collections.abc import Iterator
from typing import Any

MAX_READ_BYTES = 1 << 20


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._partial_line = b""

    @classmethod
    def connect(cls, data_parallel_rank: int) -> "Link":
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"{os.environ['BATON_CONNECTOR_SOCKETS']}/connector-{data_parallel_rank}")
        return cls(connection)

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({kind: fields}, default=str) + "\n"
        self._connection.sendall(line.encode())

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived. It does not wait."""
        try:
            received = self._connection.recv(MAX_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        lines = (self._partial_line + received).split(b"\n")
        self._partial_line = lines.pop()
        return [json.loads(line) for line in lines]

    def listen(self) -> Iterator[dict[str, Any]]:
        """Waits for each message, until the worker closes the socket. Do not mix it with `receive`."""
        with self._connection.makefile("rb") as lines:
            for line in lines:
                yield json.loads(line)
