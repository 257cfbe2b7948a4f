"""Two machines, as two network namespaces joined by a veth pair. One is killed in training.

    python -m benchmarks.two_nodes FOLDER

It needs root and iproute2. The second machine loses its link and its processes at once, so the
first hears nothing at all, as when a machine loses power.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.saboteur import holding
from tests.workspaces import BIN, ending, wait_until

from .drill.scene import kill_tree
from .ranks import SLOW, SLOW_STEPS, Deviation, small_workspace, steps_done

ADDRESSES = ("192.0.2.1", "192.0.2.2")
TIMEOUT_SECONDS = 30
HARDWARE = {
    "nodes": 2,
    "rendezvous": f"{ADDRESSES[0]}:29400",
    "strategy": "full",
    "timeout_seconds": TIMEOUT_SECONDS,
}


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def two_machines() -> Iterator[list[str]]:
    names = [f"fournee-{os.getpid()}-{number}" for number in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def main(folder: Path) -> None:
    workspace = small_workspace(folder, tiny=SLOW, pair={"hardware": HARDWARE})
    workspace.dvc("repro", "train@tiny")
    layout, log = workspace.layout("pair"), folder / "first-machine.log"
    with two_machines() as (first, second), ExitStack() as stack:

        def start(machine: str, log: Path, *arguments: str) -> subprocess.Popen[str]:
            process = subprocess.Popen(
                ["ip", "netns", "exec", machine, BIN / "fournee", *arguments],
                cwd=folder,
                env=os.environ | workspace.env,
                stderr=stack.enter_context(log.open("a")),
                text=True,
                start_new_session=True,
            )
            return stack.enter_context(ending(process))

        run = start(first, log, "run", "pair", "--until", "train")
        joined = start(second, folder / "second-machine.log", "join", "pair")
        wait_until(lambda: run.poll() is not None or steps_done(layout) >= SLOW_STEPS // 2)
        ip("-n", second, "link", "set", "wire", "down")
        kill_tree(joined.pid)
        lost = time.monotonic()
        wait_until(lambda: run.poll() is not None or "Trying again" in log.read_text())
        print(f"The job ended {time.monotonic() - lost:.0f} s after the loss:")
        print(log.read_text().splitlines()[-1])
        ip("-n", second, "link", "set", "wire", "up")
        joined = start(second, folder / "second-machine.log", "join", "pair")
        if run.wait() or joined.wait(60):
            raise SystemExit(f"The run failed. See {log}.")
    held = holding(workspace.root)
    print(
        f"The retry went on from step {held['first_step']} of {SLOW_STEPS}; rank 0 holds "
        f"{held['share']:.0%}; {Deviation.between(workspace, 'pair', 'tiny')}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
