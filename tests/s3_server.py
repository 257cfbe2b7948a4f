"""A real MinIO on loopback, which a test can stop, freeze and start again."""

import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
import uuid
from contextlib import contextmanager

KEY, SECRET = "dummy-key", "dummy-secret"
MISSING = "needs `minio` on PATH (conda-forge's minio-server)"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._process = None

    def start(self):
        if self._process:
            self._process.send_signal(signal.SIGCONT)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "HOME": str(self.folder),
        }
        self._process = subprocess.Popen(
            ["minio", "server", "--address", f"127.0.0.1:{self.port}", str(self.folder / "data")],
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 60
        while True:
            try:
                direct.open(f"{self.endpoint}/minio/health/cluster", timeout=2).close()
                return
            except OSError:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.stop()
                    raise
                time.sleep(0.05)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self):
        """Accept connections and answer none, until `start`."""
        self._process.send_signal(signal.SIGSTOP)

    def files(self):
        from s3fs import S3FileSystem

        return S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=self.endpoint,
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def new_bucket(self):
        """The s3:// location of a folder in an empty bucket."""
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.files().mkdir(name)
        return f"s3://{name}/lab"


@contextmanager
def running_s3(folder):
    """The body of a fixture: skips the test where MinIO is not installed."""
    import pytest

    if shutil.which("minio") is None:
        pytest.skip(MISSING)
    server = S3Server(folder)
    server.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            yield server
    finally:
        server.stop()
