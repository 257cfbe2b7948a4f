"""The right to publish, checked before training and again before the upload."""

from huggingface_hub import HfApi, ModelCard, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError

from ..errors import UserError
from ..network.hub import hub_errors
from ..network.retries import with_retries
from ..settings.push import PushSettings


def check_push_access(settings: PushSettings) -> None:
    """Do nothing without a repo. With one, make it if need be: only that proves the right."""
    if repo := settings.repo:
        with_retries(lambda: open_repo(repo, settings.private))


def check_license(settings: PushSettings) -> None:
    """The rest of the card's metadata is ours, or names what was found on the Hub."""
    if settings.repo and settings.license:
        card = ModelCard(f'---\nlicense: "{settings.license}"\n---\n')
        try:
            with hub_errors("Checking push.license"):
                card.validate()
        except ValueError:
            raise UserError(
                f"The Hub does not take {settings.license} as push.license. Use an identifier "
                "from https://huggingface.co/docs/hub/repositories-licenses, such as apache-2.0."
            ) from None


def open_repo(repo: str, private: bool) -> list[str]:
    """Make sure that the repository exists and takes our writes, and list its files."""
    if not get_token():
        raise UserError(
            f"push.repo is {repo}, but there is no Hub token. Set HF_TOKEN or run `hf auth login`."
        )
    api = HfApi()
    with hub_errors(f"Writing to push.repo {repo}"):
        existing = _look_up(api, repo)
        if existing and private and existing.private is False:
            raise UserError(
                f"{repo} exists and is public. Set push.private: false to publish there, or make "
                "it private on the Hub."
            )
        if not existing:
            api.create_repo(repo, private=private, exist_ok=True)
        api.auth_check(repo, write=True)  # create_repo hides a refusal on a readable repository
    return [file.rfilename for file in (existing and existing.siblings) or []]


def _look_up(api: HfApi, repo: str) -> ModelInfo | None:
    try:
        return api.model_info(repo)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 404):  # the Hub hides what the token cannot read
            return None
        raise
