"""Requests to one server, with a timeout and a few retries."""

import http.client
import ipaddress
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

_CONNECT_SECONDS = 10.0
_FIRST_RETRY_SECONDS = 0.25  # each further retry waits twice as long
_TOO_MANY_REQUESTS = 429


class ServerError(OSError):
    """A vLLM server has failed, refused or fallen silent. `status` is that of its answer, if it gave one."""

    status: int | None = None


class Cancellation:
    """Ends requests from another thread. vLLM drops a request whose connection closes."""

    def __init__(self) -> None:
        self._event, self._lock = threading.Event(), threading.Lock()
        self._sockets: set[socket.socket] = set()

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            for open_socket in self._sockets:
                with suppress(OSError):
                    open_socket.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds: float) -> None:
        if self._event.wait(seconds):
            raise CancelledError

    @contextmanager
    def watching(self, open_socket: socket.socket) -> Iterator[None]:
        with self._lock:
            self.wait(0)
            self._sockets.add(open_socket)
        try:
            yield
        finally:
            with self._lock:
                self._sockets.remove(open_socket)


@dataclass(frozen=True)
class Connection:
    url: str
    timeout: float
    retries: int
    #: Gives more words for an error, such as the end of the server's log.
    explain: Callable[[], str] = str

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.port == 0:
            raise ValueError(f"vLLM's `url` must be like http://127.0.0.1:8000, not {self.url!r:.80}.")

    def get(self, route: str) -> Any:
        return self._repeated("GET", route, None, Cancellation())

    def post(self, route: str, body: Any = None) -> Any:
        """Once only, as it changes the server."""
        return self._request("POST", route, body, Cancellation())

    def generate(self, route: str, body: Any, cancellation: Cancellation) -> Any:
        return self._repeated("POST", route, body, cancellation)

    def own_address(self) -> str:
        """This machine's address, as the server can reach it."""
        with closing(self._open()) as connection:
            return connection.sock.getsockname()[0]

    def is_on_this_machine(self) -> bool:
        with closing(self._open()) as connection:
            own, theirs = connection.sock.getsockname()[0], connection.sock.getpeername()[0]
        return own == theirs or ipaddress.ip_address(theirs).is_loopback

    def hurried(self) -> "Connection":
        """For tidying up, which a server that hangs must not hold up."""
        return replace(self, timeout=min(self.timeout, _CONNECT_SECONDS), retries=0)

    def error(self, what: str, status: int | None = None) -> ServerError:
        error = ServerError(f"The vLLM server at {self.url} {what}{self.explain()}")
        error.status = status
        return error

    def _repeated(self, method: str, route: str, body: Any, cancellation: Cancellation) -> Any:
        errors: list[ServerError] = []
        while True:
            try:
                return self._request(method, route, body, cancellation)
            except ServerError as error:
                errors.append(error)
                may_pass = error.status is None or error.status >= 500 or error.status == _TOO_MANY_REQUESTS
            if not may_pass or len(errors) > self.retries:
                raise errors[0]  # it tells the cause, and the later ones often only that the server is gone
            cancellation.wait(_FIRST_RETRY_SECONDS * 2 ** (len(errors) - 1))

    def _request(self, method: str, route: str, body: Any, cancellation: Cancellation) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        # The address that an OpenAI client takes ends in /v1, which only some of the routes have.
        prefix = urlsplit(self.url).path.rstrip("/").removesuffix("/v1")
        cancellation.wait(0)
        with closing(self._open()) as connection, cancellation.watching(connection.sock):
            try:
                connection.request(method, prefix + route, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                content = response.read()
            except TimeoutError:
                raise self.error(f"did not answer {route} within the `timeout` of {self.timeout:g} s.") from None
            except (OSError, http.client.HTTPException) as error:
                raise self.error(f"broke off {route} ({error}). It may have died.") from None
        if response.status != 200:
            words = content.decode(errors="replace")
            raise self.error(f"answered {route} with status {response.status}: {words:.600}", response.status)
        return json.loads(content) if "json" in response.headers.get_content_type() else None

    def _open(self) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except OSError as error:
            raise self.error(f"cannot be reached ({error}). It is not running, or has died.") from None
        connection.sock.settimeout(self.timeout)
        return connection
