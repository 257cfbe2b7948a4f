"""A cache whose content was damaged, with its size and times kept, counts as missing."""

import os

import pytest

from fournee.training.data.cache import cached
from fournee.training.disk.cache_file import read_cached, write_cached
from fournee.training.evaluation.cached_model import CachedModel


def overwrite(path, old, new):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_no_changed_or_missing_byte_goes_unnoticed(tmp_path):
    path, kind = tmp_path / "cache.json", dict[str, float]
    assert read_cached(path, kind) is None
    write_cached(path, kind, {"loss": 2.25})
    assert read_cached(path, kind) == {"loss": 2.25}
    intact = path.read_bytes()
    for place, byte in enumerate(intact):
        for damaged in (intact[:place], intact[:place] + bytes([byte ^ 1]) + intact[place + 1 :]):
            path.write_bytes(damaged)
            assert read_cached(path, kind) is None


def test_a_models_result_with_a_changed_digit_is_worked_out_again(tmp_path):
    model = CachedModel("Base model", object, None, list, tmp_path)
    assert model.cached(float, "loss", lambda: 2.25) == model.cached(float, "loss", float) == 2.25
    overwrite(next(tmp_path.iterdir()), b"2.25", b"0.25")
    assert model.cached(float, "loss", lambda: 2.25) == 2.25


@pytest.mark.parametrize(("name", "old"), [("files/rows", b"Voici"), ("contents.json", b"files")])
def test_prepared_data_is_prepared_again(tmp_path, name, old):
    def build(folder):
        built.append((folder / "rows").write_text("Voici"))

    built, entry = [], tmp_path / "entry"
    cached(entry, build), cached(entry, build)
    overwrite(entry / name, old, bytes(5))
    assert (cached(entry, build) / "rows").read_text() == "Voici"
    assert len(built) == 2
