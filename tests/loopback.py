"""Runs a stand-in HTTP server for the length of a block."""

import threading
from contextlib import contextmanager


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
