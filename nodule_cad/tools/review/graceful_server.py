"""A threaded WSGI server that completes its active requests before the process exits."""

from __future__ import annotations

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Condition, Thread

from flask import Flask
from werkzeug.serving import ThreadedWSGIServer, WSGIRequestHandler


class GracefulServer(ThreadedWSGIServer):
    """Tracks requests instead of joining threads, because browsers hold idle connections open."""

    def __init__(self, host: str, port: int, app: Flask) -> None:
        super().__init__(host, port, app, _RequestHandler)
        self._condition, self._active_request_count, self._is_stopping = Condition(), 0, False

    @contextmanager
    def handle_stop_signals(self) -> Iterator[None]:
        """End `serve_forever` on SIGINT, SIGTERM or SIGHUP. Repeated signals do not interrupt the shutdown."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            numbers.append(signal.SIGHUP)
        with ExitStack() as stack:
            for number in numbers:
                previous_handler = signal.signal(number, lambda *_: Thread(target=self.shutdown, daemon=True).start())
                stack.callback(signal.signal, number, previous_handler)
            yield

    @contextmanager
    def track_request(self) -> Iterator[bool]:
        """Count a request as active, and yield whether it may run."""
        with self._condition:
            self._active_request_count += 1
            may_run = not self._is_stopping
        try:
            yield may_run
        finally:
            with self._condition:
                self._active_request_count -= 1
                self._condition.notify_all()

    def wait_for_requests(self) -> None:
        """Reject further requests on open connections, and block until the active ones are complete."""
        with self._condition:
            self._is_stopping = True
            if self._active_request_count:
                logging.getLogger(__name__).warning("Completing the active requests before exiting.")
            self._condition.wait_for(lambda: not self._active_request_count)


class _RequestHandler(WSGIRequestHandler):
    server: GracefulServer
    timeout = 60  # Seconds, for each socket operation: a stalled client must not block the shutdown forever.

    def run_wsgi(self) -> None:
        with self.server.track_request() as may_run:
            if may_run:
                super().run_wsgi()
            else:
                self.close_connection = True

    def log_error(self, format: str, *args: object) -> None:
        """Do not log the timeouts of idle connections, or malformed request lines, which can contain the token."""
