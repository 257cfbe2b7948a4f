"""One round of rejection sampling: sample candidates, score them, and keep each prompt's best."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data.sources.listings import parse_rows
from ..data.store import Kind
from ..disk.cache_file import read_cached, write_cached
from ..disk.digests import text_digest
from ..disk.stored import Record
from ..display.progress import Progress
from ..errors import UserError
from ..records import Answer
from ..sampling.sampler import generate
from ..scoring.metric import Fields, Metric, Reward
from ..scoring.reader import read_response
from ..scoring.response import Response
from ..settings.evaluation import GenerationTest
from ..settings.rounds import RoundSettings
from .generation.cases import Prompt, spell
from .generation.results import Round, Scored

_DRAWS_WITHOUT_PROMPTS = 800
_CHUNK = 512  # candidates that are saved together, and so the most that a kill can lose
_BEST_SHOWN = 5


@dataclass(frozen=True)
class Candidate:
    draw: int
    prompt: Prompt
    text: str
    reward: Reward
    response: Response | None = None
    """The text as its template reads."""

    @property
    def identity(self) -> tuple[str, str]:
        return spell(self.prompt), self.reward.identity

    def as_row(self, kind: Kind) -> Fields:
        if kind == "text":
            return {"text": spell(self.prompt) + self.text}
        asked = self.prompt
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        return {"messages": [*turns, (self.response or read_response(self.text)).as_message()]}


class _Chunk(Record):
    answers: list[Answer]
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
                path, chunk = self._sample([ids[draw] for draw in part], start, progress)
                in_use.add(path)
                responses = [
                    self._read(answer, ids[draw])
                    for answer, draw in zip(chunk.answers, part, strict=True)
                ]
                rewards = self._score(path, chunk, responses, [rows[draw] for draw in part])
                for draw, read, reward in zip(part, responses, rewards, strict=True):
                    if read and reward:
                        valid.append(Candidate(draw, rows[draw]["prompt"], read.raw, reward, read))
        for path in set(self.folder.iterdir()) - in_use:
            path.unlink()
        return valid

    def _sample(
        self, prompts: list[list[int]], start: int, progress: Progress
    ) -> tuple[Path, _Chunk]:
        seed = (self.settings.seed, self.number, start)
        how = (self.settings.max_new_tokens, self.settings.temperature, seed)
        path = (
            self.folder / f"{text_digest(json.dumps([self.weights_digest, prompts, how]), 32)}.json"
        )
        if chunk := read_cached(path, _Chunk):
            progress.advance(len(prompts))
            return path, chunk
        batch = self.settings.sampling_batch
        answers = generate(self.model, self.tokenizer, prompts, *how, batch, progress.advance)
        write_cached(path, _Chunk, chunk := _Chunk(answers=answers))
        return path, chunk

    def _read(self, answer: Answer, prompt: list[int]) -> Response | None:
        """None for an answer that is empty, or that never ends or leaves its reasoning."""
        response = read_response(answer.text, self.tokenizer, prompt, answer.ids)
        return response if answer.stopped and response.body else None

    def _score(
        self, path: Path, chunk: _Chunk, responses: list[Response | None], rows: list[Fields]
    ) -> list[Reward | None]:
        scored_by = text_digest(json.dumps([self.scorer.name, self.scorer.digest, rows]), 32)
        if chunk.scored_by == scored_by:
            return chunk.rewards
        pairs = zip(responses, rows, strict=True)
        rewards = [response and self.scorer(response, row) for response, row in pairs]
        scored = _Chunk(answers=chunk.answers, rewards=rewards, scored_by=scored_by)
        write_cached(path, _Chunk, scored)
        return rewards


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
