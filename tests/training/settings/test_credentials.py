import pytest

from fournee.training.errors import UserError
from fournee.training.network.bucket import Bucket
from fournee.training.network.hub import pin
from fournee.training.settings.credentials import check_credentials, refuse_credentials_in


@pytest.mark.parametrize("token", ["“hf_secret”", '"hf_secret"', "hf_secret\u200b", "a secret"])
def test_a_token_that_was_pasted_with_more_is_named_and_not_shown(monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match="HF_TOKEN holds") as refusal:
        pin("org/model", None, "model")
    assert "secret" not in str(refusal.value)


def test_so_is_a_key_of_the_bucket(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "‘secret’")
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY holds"):
        Bucket.at("s3://bucket/lab")


def test_a_line_end_and_a_password_of_ones_own_pass(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\r\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "l'été à Paris")
    assert check_credentials() is None


@pytest.mark.parametrize(
    "url", ["s3://key:secret@bucket/lab", "s3://key:sec/ret@bucket", "s3://bucket/lab?key=secret"]
)
def test_a_url_with_a_key_in_it_is_refused_and_not_shown(url):
    with pytest.raises(UserError, match="storage holds credentials") as refusal:
        refuse_credentials_in(url, "storage")
    assert "sec" not in str(refusal.value)


@pytest.mark.parametrize("url", [None, "s3://bucket/ana@lab/12:00", "s3://bucket/part-?.jsonl"])
def test_other_urls_pass(url):
    assert refuse_credentials_in(url, "storage") is None
