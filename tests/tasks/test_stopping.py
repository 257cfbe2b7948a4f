import signal
import time
from contextlib import suppress

import pytest

from fournee.tasks import stopping
from fournee.tasks.stopping import deferring_stop, stopping_at_once
from fournee.training.errors import Stopped


def test_a_stop_that_a_library_swallows_comes_again(monkeypatch):
    monkeypatch.setattr(stopping, "_GRACE_SECONDS", 0.1)
    with pytest.raises(Stopped, match="SIGUSR1"), stopping_at_once():
        with suppress(Exception):
            signal.raise_signal(signal.SIGUSR1)
        time.sleep(60)


def test_a_stop_that_a_library_wraps_is_still_a_stop():
    with pytest.raises(Stopped), stopping_at_once():
        try:
            signal.raise_signal(signal.SIGTERM)
        except Exception as error:
            raise ImportError("could not load") from error


def test_a_deferred_stop_waits_and_the_earlier_handler_comes_back():
    before = signal.getsignal(signal.SIGINT)
    with deferring_stop() as stop:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Stopped), stopping_at_once():
            pytest.fail("the work began")
    assert signal.getsignal(signal.SIGINT) is before
    with pytest.raises(Stopped, match="SIGINT"):
        stop.raise_if_requested()
