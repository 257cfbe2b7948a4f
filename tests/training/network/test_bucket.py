"""A real MinIO, behind a proxy that behaves as less obliging servers do."""

import io
import threading
import time

import pytest

from fournee.training.errors import TransientError, UserError
from fournee.training.network import bucket as bucket_module
from fournee.training.network.bucket import Bucket

pytestmark = pytest.mark.slow

LARGE = bytes(48 * 2**20)  # more than the sockets' buffers hold


def test_the_check_of_access_leaves_nothing_behind(s3, s3_proxy):
    bucket = Bucket.at(s3.new_bucket())
    bucket.check_access()
    assert {"PUT", "GET", "DELETE"} <= {method for method, _ in s3_proxy.passed}
    assert bucket.names() == set()


@pytest.mark.parametrize(
    ("method", "error", "kind"),
    [
        ("PUT", (403, "AccessDenied"), UserError),
        ("DELETE", (403, "AccessDenied"), UserError),
        ("GET", (404, "NoSuchKey"), UserError),
        ("PUT", (400, "XMinioAdminBucketQuotaExceeded"), UserError),
        ("PUT", (400, "RequestTimeout"), TransientError),
        ("PUT", (503, "SlowDown"), TransientError),
    ],
)
def test_a_refusal_is_the_users_to_mend_and_an_outage_is_not(
    s3, s3_proxy, monkeypatch, method, error, kind
):
    monkeypatch.setattr(bucket_module, "ATTEMPTS", 1)
    s3_proxy.error, s3_proxy.fails = error, lambda asked, _: asked == method
    with pytest.raises(kind):
        Bucket.at(s3.new_bucket()).check_access()


def test_an_upload_does_not_wait_for_100_continue(s3, s3_proxy):
    s3_proxy.sends_continue = False
    bucket = Bucket.at(s3.new_bucket())
    bucket.write("loaf", b"rye")
    assert bucket.read("loaf") == b"rye"


def test_no_request_has_a_header_that_google_cloud_storage_refuses(
    s3, s3_proxy, tmp_path, monkeypatch
):
    def checksum_headers():
        return {name for name in s3_proxy.header_names if "checksum" in name or "trailer" in name}

    url, path = s3.new_bucket(), tmp_path / "weights"
    with path.open("wb") as file:
        file.truncate(101 * 2**20)  # it goes up in parts
    bucket = Bucket.at(url)
    bucket.check_access()
    bucket.upload(path, "weights")
    assert bucket.sizes() == {"weights": path.stat().st_size}
    assert not checksum_headers()
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_SUPPORTED")  # for Object Lock
    Bucket.at(url).check_access()
    assert checksum_headers()


def test_an_upload_that_the_server_stops_reading_is_an_outage(s3, s3_proxy, monkeypatch):
    monkeypatch.setattr(bucket_module, "TRANSFER_SECONDS", 0.2)
    monkeypatch.setattr(bucket_module, "ATTEMPTS", 1)
    bucket, released = Bucket.at(s3.new_bucket()), threading.Event()
    s3_proxy.before_body = lambda _: released.wait()
    with pytest.raises(TransientError, match="ReadTimeoutError"):
        bucket.write("weights", LARGE)
    released.set()


def test_an_upload_may_outlast_the_timeout_for_as_long_as_it_moves(s3_proxy, monkeypatch):
    def read_slowly(handler):
        parts = []
        for _ in range(12):
            parts.append(handler.rfile.read(2 * 2**20))
            time.sleep(0.25)
        parts.append(handler.rfile.read(len(LARGE) - 24 * 2**20))
        received.append(sum(map(len, parts)))
        handler.rfile = io.BytesIO()

    monkeypatch.setattr(bucket_module, "TRANSFER_SECONDS", 1)
    received, s3_proxy.before_body = [], read_slowly
    s3_proxy.error, s3_proxy.fails = (200, ""), lambda *_: True  # the proxy answers by itself
    Bucket.at("s3://bucket/lab").write("weights", LARGE)
    assert len(LARGE) in received
