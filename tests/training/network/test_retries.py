from unittest.mock import Mock

import pytest

from fournee.training.errors import TransientError, UserError
from fournee.training.network import retries


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(retries.time, "sleep", waited.append)
    return waited


def test_a_passing_fault_is_waited_out_with_growing_pauses(waits):
    call = Mock(side_effect=[TransientError("503."), TransientError("503."), "answer"])
    assert retries.with_retries(call) == "answer"
    assert waits == [0.5, 1]


@pytest.mark.parametrize(("kind", "calls"), [(TransientError, 6), (UserError, 1)])
def test_a_lasting_fault_is_raised_and_a_mistake_is_not_repeated(waits, kind, calls):
    call = Mock(side_effect=kind("No."))
    with pytest.raises(kind):
        retries.with_retries(call)
    assert call.call_count == calls
