"""Where a model is published."""

from typing import Self

from pydantic import model_validator

from .section import Section, setting


class PushSettings(Section):
    """The Hugging Face Hub. The token comes from HF_TOKEN or `hf auth login`, never from here."""

    affects = ("push",)

    repo: str | None = setting(
        None,
        "The repository, as `owner/name`. Without one, nothing is published.",
        affects=("dry_run", "report", "push"),
        pattern=r"^\w[\w.-]*/\w[\w.-]*$",
    )
    private: bool = setting(
        True, "Publish only to a private repository.", affects=("dry_run", "push")
    )
    license: str | None = setting(
        None, "The model card's licence, such as `apache-2.0`.", pattern=r"^[a-z0-9][a-z0-9.-]*$"
    )
    description: str | None = setting(None, "The model card's first paragraph, in Markdown.")

    @model_validator(mode="after")
    def _is_a_hub_name(self) -> Self:
        if self.repo and ("--" in self.repo or ".." in self.repo or self.repo.endswith(".git")):
            raise ValueError("the Hub refuses a repo with -- or .. in it, or one that ends in .git")
        return self
