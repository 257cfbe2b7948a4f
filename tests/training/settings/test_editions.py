from fournee.training.settings import editions
from fournee.training.settings.experiment import Experiment


def experiment(**sections):
    return Experiment.model_validate({"model": {"depth": 2}, "data": {"source": "a"}} | sections)


def test_the_edition_reaches_every_section_and_source():
    settings = experiment(data={"source": "a", "test_source": "b"})
    earlier = settings.under(3).with_max_length(99)
    sources = [source for _, source in earlier.data.sources()]
    assert {part.edition for part in (earlier, earlier.train, earlier.data, *sources)} == {3}
    assert settings.train.edition == editions.EDITION


def test_a_changed_default_changes_neither_the_settings_nor_the_identity_of_a_run(monkeypatch):
    monkeypatch.setitem(editions.FORMER_DEFAULTS, 3, {"train": {"clip": 5.0}})
    assert (experiment().under(3).train.clip, experiment().under(4).train.clip) == (5.0, 1.0)
    for given in ({}, {"clip": 5.0}):
        assert "train" not in experiment(train=given).under(3).identity("train")
    assert experiment(train={"clip": 1.0}).under(3).identity("train")["train"] == {"clip": 1.0}
