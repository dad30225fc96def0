"""Messages over a pair of pipes, with a timeout that works on every platform."""

import os
import pickle
import queue
import threading
from contextlib import suppress
from typing import Any

import cloudpickle

TICK_S = 0.05  # between looks at whatever a process is waiting for
CLOSED = object()
_HEADER = 8


class Channel:
    """Owns two descriptors. It is unbuffered, so a forked worker inherits no lock and no unsent data."""

    def __init__(self, read: int, write: int) -> None:
        self._read, self._write = read, write
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._reader = threading.Thread(target=self._listen, name="dlkit-channel", daemon=True)
        self._reader.start()

    def send(self, message: Any) -> None:
        """Send a message. A closed pipe is ignored, since the supervisor notices the process's exit."""
        body = cloudpickle.dumps(message)
        data = memoryview(len(body).to_bytes(_HEADER) + body)
        with self._sending, suppress(OSError):
            while data:
                data = data[os.write(self._write, data) :]

    def receive(self, timeout: float) -> Any:
        """Return the next message, None if none came in time, or CLOSED once at the end."""
        try:
            body = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        return pickle.loads(body) if body else CLOSED

    def close(self) -> None:
        os.close(self._write)
        self._reader.join(0.2)

    def _listen(self) -> None:
        while body := self._take(int.from_bytes(self._take(_HEADER))):
            self._inbox.put(body)
        os.close(self._read)
        self._inbox.put(b"")

    def _take(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (more := os.read(self._read, count - len(data))):
                return b""
            data += more
        return bytes(data)
