import pytest

from tests.finished import finished_workspace
from tests.hub_server import hub_in_use


@pytest.fixture
def hub(monkeypatch):
    with hub_in_use(monkeypatch) as hub:
        yield hub


@pytest.fixture
def workspace(tmp_path_factory, monkeypatch):
    """With a finished run, for the stages after training. Earlier stages' tests make their own."""
    workspace = finished_workspace(tmp_path_factory)
    monkeypatch.chdir(workspace.root)
    return workspace
