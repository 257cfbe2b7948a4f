"""Run a user's metric in a subprocess, so that a hang or a crash cannot take the stage down."""

import faulthandler
import os
import subprocess
import sys
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, SupportsFloat

from ..errors import FourneeError, UserError
from ..user_code import load_user_code, snapshot_of, user_code_errors
from .signatures import adapted

_LOADING_SECONDS = 600  # it may load a model of its own


class IsolatedFunction:
    """The process starts at the first call, and again after a call that ended it.

    Each of them runs the same snapshot of the code.
    """

    def __init__(self, name: str, setting: str, seconds: float) -> None:
        self._name, self._setting, self._seconds = name, setting, seconds
        self._snapshot = snapshot_of(name)
        self._pipe: Any = None

    def __call__(self, answer: str, row: dict[str, Any]) -> Any:
        self.start()
        failure = f"{self._name} failed on the answer {answer[:200]!r}"
        return self._request((answer, row), failure, self._seconds)

    def start(self) -> None:
        if self._pipe:
            return
        self._pipe, child_end = Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what it prints must not mix with a command's JSON
                start_new_session=True,  # Ctrl-C is for the stage
            )
        self._kill = weakref.finalize(self, _kill, self._process)
        failure = f"{self._setting}: {self._name} cannot be loaded"
        code = self._name, self._setting, self._snapshot
        self._request(code, failure, max(_LOADING_SECONDS, self._seconds))

    def _request(self, arguments: tuple[Any, ...], failure: str, seconds: float) -> Any:
        is_reward = self._setting == "train.rewards"
        limit = "train.reward_seconds" if is_reward else "evaluate.metric_seconds"
        problem = f"it did not return within {seconds:g} s. Fix it, or raise {limit}"
        try:
            self._pipe.send((arguments, failure, seconds))
            if self._pipe.poll(seconds):
                reply = self._pipe.recv()
                if isinstance(reply, FourneeError):
                    raise reply
                return reply
        except (EOFError, OSError):
            problem = f"its process ended with the status {self._process.wait()}. Fix it"
        self._kill()
        self._pipe = None
        raise UserError(f"{failure}: {problem}, and run the same command.")


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _serve(pipe: Connection) -> None:
    function, devnull = None, os.open(os.devnull, os.O_WRONLY)
    while True:
        arguments, failure, seconds = pipe.recv()
        # If the stage was killed meanwhile, nobody else would end a hang.
        faulthandler.dump_traceback_later(seconds + 5, exit=True, file=devnull)
        try:
            with user_code_errors(failure):
                if function is None:
                    function, reply = adapted(load_user_code(*arguments)), None
                else:
                    reply = _picklable(function(*arguments))
        except FourneeError as error:
            reply = UserError(str(error))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        pipe.send(reply)


def _picklable(returned: Any) -> Any:
    if isinstance(returned, tuple) and len(returned) == 2:
        return _picklable(returned[0]), str(returned[1])
    if isinstance(returned, str | None):
        return returned
    return float(returned) if isinstance(returned, SupportsFloat) else repr(returned)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
