"""export/checks.json. Reading it needs no torch."""

from pathlib import Path

from ..disk.stored import Record, StoredRecord
from ..evaluation.generation.results import GenerationOutcome, Generations, MarkedAnswer

CHECKS, MODELFILE = "checks.json", "Modelfile"


class CheckedFile(Record):
    """What one file did in its engine."""

    name: str
    variant: str
    engine: str
    size: int
    faults: list[str] = []  # where it departs from training, which no setting excuses
    loss: float | None = None
    tokens_per_second: float | None = None
    answers: list[MarkedAnswer] = []  # in the order of generations.json

    @property
    def passed(self) -> int:
        return sum(answer.passed for answer in self.answers)

    def lost(self, generations: Generations) -> list[tuple[GenerationOutcome, MarkedAnswer]]:
        """The tests that the model passes and this file fails, each with the file's answer."""
        pairs = zip(generations.tests, self.answers, strict=False)
        return [(test, answer) for test, answer in pairs if test.tuned.passed and not answer.passed]


class Exports(StoredRecord):
    export: str | None = None  # a digest of the model that the files were made from
    loss: float | None = None  # the model's own, on the tokens that the files were scored on
    tokens: int = 0
    files: list[CheckedFile] = []
    modelfile: CheckedFile | None = None  # what it did in Ollama, where that is installed
    no_modelfile: str | None = None  # why none was written
    faults: list[str] = []  # where the transformers folder departs from training
    replaced: dict[str, str] = {}  # the text that is published in place of some of its files
    temperature: float = 0  # of the generation tests, and so the default of each server
    loader: str = "AutoModelForCausalLM"  # the class of transformers that loads the model
    sha256: dict[str, str] = {}  # of each file that is there to be published, by its name

    @property
    def checked(self) -> list[CheckedFile]:
        return [*self.files, *filter(None, [self.modelfile])]

    @property
    def gguf(self) -> list[CheckedFile]:
        return [file for file in self.files if file.name.endswith(".gguf")]

    @classmethod
    def found_in(cls, folder: Path) -> "Exports":
        """Empty for an experiment that has not run since the export stage was added."""
        return cls.read(folder / CHECKS) if (folder / CHECKS).exists() else cls()
