from types import SimpleNamespace

import pytest

from fournee.flows.ssh.secrets import needed_variables
from fournee.tasks.config.params import from_overrides
from fournee.training.errors import UserError


@pytest.fixture(autouse=True)
def signed_in_everywhere(monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "FOURNEE_JUDGE_KEY", "BOT", "POD", "OTHER"):
        monkeypatch.setenv(name, f"secret-of-{name}")


def needed(*overrides, pins=(), asked=()):
    settings = from_overrides(["model.name=m", "data.source=a.jsonl", *overrides])
    return needed_variables([SimpleNamespace(settings=settings, pins=pins)], asked)


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ([], set()),
        (["push.repo=me/model"], {"HF_TOKEN", "HF_ENDPOINT"}),
        (["tracking.wandb=offline"], set()),
        (["tracking.wandb=online"], {"WANDB_API_KEY", "WANDB_MODE"}),
        (["evaluate.judge={url: 'http://127.0.0.1:9', model: m}"], {"FOURNEE_JUDGE_KEY"}),
        (["finish.notify=['json://$BOT']", "finish.command=echo ${POD} $HOME $NO"], {"BOT", "POD"}),
    ],
)
def test_only_what_the_run_needs_travels(overrides, names):
    assert needed(*overrides).keys() == names


def test_the_hubs_token_travels_only_for_a_repository_that_is_not_public(monkeypatch):
    def auth_check(repo, repo_type, token):
        if repo == "meta/gated" and not token:
            raise OSError("401")

    monkeypatch.setattr("huggingface_hub.auth_check", auth_check)
    assert "HF_TOKEN" not in needed(pins=["model open/model@main"])
    assert "HF_TOKEN" in needed(pins=["model open/model@main", "dataset meta/gated@main"])


def test_an_aws_profile_becomes_its_keys(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[work]\naws_access_key_id=id\naws_secret_access_key=key\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    found = needed("storage=s3://bucket/runs")
    assert (found["AWS_ACCESS_KEY_ID"], found["AWS_SECRET_ACCESS_KEY"]) == ("id", "key")


def test_env_takes_a_name_and_never_repeats_a_value():
    assert needed(asked=["OTHER"]) == {"OTHER": "secret-of-OTHER"}
    with pytest.raises(UserError, match="Export KEY first") as error:
        needed(asked=["KEY=hunter2"])
    assert "hunter2" not in str(error.value)
