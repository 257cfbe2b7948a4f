"""Prompts as examples, for the objectives that sample their own answers."""

import numpy as np

from ..data.store import TokenStore
from ..errors import UserError
from ..objectives.sampled import Group
from ..scoring.built_in import Fields
from .examples import Examples


class Prompts(Examples):
    """Until it is answered, a prompt stands for the longest answer that it could get. That is
    what the trials of kernels and of memory run on."""

    def __init__(self, store: TokenStore, max_new_tokens: int) -> None:
        if len(store) and store.learn_from != "prompts":
            raise UserError(
                "This objective samples its own answers, so it needs chats that were read as "
                "prompts. Set data.learn_from: prompts, or pass that to load_tokens."
            )
        self.store, self.max_new_tokens = store, max_new_tokens
        self.sizes = np.minimum(store.lengths - store.supervised + max_new_tokens, store.max_length)

    def get(self, index: int, pass_number: int = 0) -> Group:
        prompt = self.ids(index)
        answer = np.resize(prompt, max(1, self.sizes[index] - len(prompt))).tolist()
        return Group(prompt, [answer], [0.0], len(answer))

    def ids(self, index: int) -> list[int]:
        return self.store.prompt(index).tolist()

    def row(self, index: int) -> tuple[Fields, str]:
        """What a reward is told of the row, and where the row is in the user's file."""
        row = self.store.row(index)
        turns = row.messages[: len(row.messages) - (row.answer is not None)]
        fields = {"prompt": turns[0]["content"] if len(turns) == 1 else turns}
        fields |= {"messages": row.messages} | row.columns
        given = {"completion": row.answer, "tool_calls": row.messages[-1].get("tool_calls")}
        return fields | {key: value for key, value in given.items() if value is not None}, row.where
