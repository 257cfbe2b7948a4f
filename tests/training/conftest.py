import pytest

from tests.engines import random_store


@pytest.fixture
def store(tmp_path):
    return random_store(tmp_path / "train")


@pytest.fixture
def held_out(tmp_path):
    return random_store(tmp_path / "validation", rows=6, seed=1)
