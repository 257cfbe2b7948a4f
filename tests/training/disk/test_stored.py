import pytest

from fournee.training.disk.stored import StoredRecord
from fournee.training.errors import UserError


class Duration(StoredRecord):
    format: int = 3
    seconds: int

    @classmethod
    def upgrade(cls, fields, format):
        old, new = {1: ("hours", "minutes"), 2: ("minutes", "seconds")}[format]
        return {new: 60 * fields[old]}


def test_a_record_is_upgraded_one_format_at_a_time_and_a_newer_one_is_refused():
    for stored in (b'{"format": 1, "hours": 2}', b'{"format": 2, "minutes": 120}'):
        assert Duration.parse(stored, "a file") == Duration(seconds=7200)
    with pytest.raises(UserError, match="a file has format 4"):
        Duration.parse(b'{"format": 4}', "a file")
