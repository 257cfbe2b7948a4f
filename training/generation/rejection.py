"""One round's sampling: draw candidates, score them, and keep each prompt's best."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data.reading.listings import parse_rows
from ..data.store import Kind
from ..digests import text_digest
from ..errors import UserError
from ..progress import Progress
from ..scoring.metric import Fields, Metric, Reward
from ..settings.evaluation import GenerationTest
from ..settings.rounds import RoundSettings
from ..stored import StoredRecord
from .cases import Prompt, spell
from .results import Round, Scored
from .sampling import generate

_DRAWS_WITHOUT_PROMPTS = 800
_CHUNK = 512  # candidates that are saved together, and so the most that a kill can lose
_BEST_SHOWN = 5


@dataclass(frozen=True)
class Candidate:
    draw: int
    prompt: Prompt
    text: str
    reward: Reward

    @property
    def identity(self) -> tuple[str, str]:
        return spell(self.prompt), self.reward.identity

    def as_row(self, kind: Kind) -> Fields:
        if kind == "text":
            return {"text": spell(self.prompt) + self.text}
        asked = self.prompt
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        return {"messages": [*turns, {"role": "assistant", "content": self.text.strip()}]}


class _Chunk(StoredRecord):
    texts: list[str | None]  # None for an answer that did not end
    rewards: list[Reward | None] = []
    scored_by: str = ""


@dataclass(frozen=True)
class Sampling:
    """Each chunk is saved in `folder` under all that decides it, so no work is done twice."""

    model: Any
    tokenizer: Any
    weights_digest: str
    encode: Callable[[Prompt], list[int]]
    scorer: Metric
    settings: RoundSettings
    number: int
    folder: Path

    def valid_candidates(self, rows: list[Fields]) -> list[Candidate]:
        draws = [draw for draw in range(len(rows)) for _ in range(self.settings.candidates)]
        ids = [self.encode(row["prompt"]) for row in rows]
        valid, in_use = [], set()
        with Progress(f"Sampling round {self.number}", len(draws), unit="answers") as progress:
            for start in range(0, len(draws), _CHUNK):
                part = draws[start : start + _CHUNK]
                path = self._sample([ids[draw] for draw in part], start, progress)
                chunk = self._score(path, [rows[draw] for draw in part])
                in_use.add(path)
                for draw, text, reward in zip(part, chunk.texts, chunk.rewards, strict=True):
                    if text and reward:
                        valid.append(Candidate(draw, rows[draw]["prompt"], text, reward))
        for path in set(self.folder.iterdir()) - in_use:
            path.unlink()
        return valid

    def _sample(self, prompts: list[list[int]], start: int, progress: Progress) -> Path:
        seed = (self.settings.seed, self.number, start)
        how = (self.settings.max_new_tokens, self.settings.temperature, seed)
        path = (
            self.folder / f"{text_digest(json.dumps([self.weights_digest, prompts, how]), 32)}.json"
        )
        if path.exists():
            progress.advance(len(prompts))
            return path
        batch = self.settings.sampling_batch
        answers = generate(self.model, self.tokenizer, prompts, *how, batch, progress.advance)
        _Chunk(texts=[answer.text if answer.stopped else None for answer in answers]).write(path)
        return path

    def _score(self, path: Path, rows: list[Fields]) -> _Chunk:
        chunk = _Chunk.read(path)
        scored_by = text_digest(json.dumps([self.scorer.name, self.scorer.digest, rows]), 32)
        if chunk.scored_by != scored_by:
            rewards = [
                self.scorer(text, row) if text and text.strip() else None
                for text, row in zip(chunk.texts, rows, strict=True)
            ]
            chunk = _Chunk(texts=chunk.texts, rewards=rewards, scored_by=scored_by)
            chunk.write(path)
        return chunk


def draw_prompts(settings: RoundSettings, number: int, kind: Kind) -> list[Fields]:
    """This round's prompts. With more draws than prompts, each comes up about equally often."""
    if not settings.prompts:
        if kind == "chat":
            raise UserError("A chat model needs prompts to answer: set rounds.prompts.")
        return [{"prompt": ""}] * (settings.draws or _DRAWS_WITHOUT_PROMPTS)
    rows = read_prompts(settings.prompts)
    random.Random(f"{settings.seed} {number}").shuffle(rows)
    return [rows[draw % len(rows)] for draw in range(settings.draws or len(rows))]


def read_prompts(path: str) -> list[Fields]:
    """Rows that have a sound `prompt`. Their other keys are the scorer's business."""

    def checked(row: Fields) -> Fields:
        if "prompt" not in row:
            raise ValueError(f"no prompt among its keys ({', '.join(row)})")
        return row | GenerationTest(prompt=row["prompt"]).model_dump(include={"prompt"})

    return parse_rows(path, checked)


def keep_best(valid: list[Candidate], min_reward: float | None) -> list[Candidate]:
    """For each draw, its best answer that no other draw of the same prompt has given."""
    kept: dict[int, Candidate] = {}
    taken = set()
    for candidate in sorted(valid, key=lambda candidate: -candidate.reward.value):
        good_enough = min_reward is None or candidate.reward.value >= min_reward
        if good_enough and candidate.draw not in kept and candidate.identity not in taken:
            kept[candidate.draw] = candidate
            taken.add(candidate.identity)
    return list(kept.values())


def summarise(number: int, sampled: int, valid: list[Candidate], kept: list[Candidate]) -> Round:
    return Round(
        number=number,
        sampled=sampled,
        valid=len(valid),
        distinct=len({candidate.identity for candidate in valid}),
        kept=len(kept),
        mean_reward=fmean(candidate.reward.value for candidate in valid) if valid else None,
        kept_reward=fmean(candidate.reward.value for candidate in kept) if kept else None,
        best=[
            Scored(prompt=spell(best.prompt), text=best.text, reward=best.reward.value)
            for best in kept[:_BEST_SHOWN]
        ],
    )
