"""/metrics, /healthz and /readyz, on threads of their own."""

import socket
import threading
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler


class ProbeServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry = registry
        self.passing = {"/healthz": True, "/readyz": False}
        super().__init__((host, port), _Handler)
        threading.Thread(target=self.serve_forever, args=[0.1], name="probes", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A prober that hangs up is not worth a traceback."""


class _Handler(MetricsHandler):
    server: ProbeServer
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif path in self.server.passing:
            passing = self.server.passing[path]
            self.send_response(200 if passing else 503)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"ok\n" if passing else b"not ok\n")
        else:
            self.send_error(404, "the paths are /metrics, /healthz and /readyz")
