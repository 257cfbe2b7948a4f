"""What can be checked of infra/ with no container engine and no cluster."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path
from string import Template

import pytest
import yaml

from fournee.training.errors import GateError, NotStoredError, Stopped, TransientError
from fournee.training.settings.hardware import HardwareSettings
from tests.containers import WORKER

ROOT = Path(__file__).parents[1]
INFRA = ROOT / "infra"
SERVICES = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]
VARIABLES = [pair for service in SERVICES.values() for pair in service["environment"].items()]


def instructions(name):
    lines = (INFRA / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.removeprefix(f"{name} ") for line in lines if line.startswith(f"{name} ")]


def installed_by(script, home, variables):
    """Runs `script` with installers that only record. Returns what it installs, and the pins."""
    (home / "bin").mkdir()
    for program in ("pip", "uv", "rm"):
        record = f'printf "%s\\n" "$@" > {program}.arguments'
        (home / "bin" / program).write_text(f"#!/bin/sh\n{record}\n")
        (home / "bin" / program).chmod(0o755)
    given = variables | {"HOME": home, "PATH": f"{home / 'bin'}:{os.defpath}"}
    subprocess.run(["bash", "-euc", script], cwd=home, env=given, check=True)
    (recorded,) = {*home.glob("*.arguments")} - {home / "rm.arguments"}
    arguments = recorded.read_text().splitlines()
    package, extras = re.fullmatch(r"(.*)\[(.*)\]", arguments[-1]).groups()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert set(extras.split(",")) == project["optional-dependencies"].keys() - {"dev"}
    return package, arguments[arguments.index("-c") + 1]


def test_the_image_installs_the_checkout_with_every_extra_and_the_pins(tmp_path):
    copied = dict(line.split()[::-1] for line in instructions("COPY"))
    script = [line for line in instructions("RUN") if "pip install" in line][-1]
    defaults = dict(line.split("=") for line in instructions("ARG"))
    package, pins = installed_by(script, tmp_path, defaults)
    assert (copied[package], copied[pins]) == (".", "constraints.txt")


def test_every_port_is_on_loopback():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_no_password_has_a_default_and_the_server_asks_for_one():
    secrets = [value for name, value in VARIABLES if re.search("PASSWORD|SECRET|AUTH", name)]
    assert all(re.search(r"\$\{\w+:\?", value) for value in secrets)
    server, worker = (SERVICES[name]["environment"] for name in ("prefect", "worker"))
    assert server["PREFECT_SERVER_API_AUTH_STRING"] == worker["PREFECT_API_AUTH_STRING"]


def test_prefect_knows_every_setting_and_is_the_pinned_release():
    from prefect.settings import Settings
    from prefect.settings.legacy import _get_valid_setting_names

    used = {name for name, _ in VARIABLES if name.startswith("PREFECT_")}
    assert used - _get_valid_setting_names(Settings) == set()
    release = re.search(r":([\d.]+)-", SERVICES["prefect"]["image"])[1]
    assert f"prefect=={release}" in (ROOT / "constraints.txt").read_text().split()


def test_prefect_accepts_the_work_pool_template():
    from prefect.server.schemas.actions import WorkPoolCreate

    template = json.loads((INFRA / "kubernetes" / "work-pool.json").read_text())
    pool = WorkPoolCreate(name="fournee", type="kubernetes", base_job_template=template)
    used = set(re.findall(r"\{\{ (\w+) \}\}", json.dumps(pool.base_job_template)))
    assert used == set(template["variables"]["properties"])


def test_a_pod_keeps_the_images_entrypoint_and_workspace():
    dockerfile = (INFRA / "Dockerfile").read_text()
    copied = dict(line.split()[::-1] for line in instructions("COPY"))
    (entrypoint,) = instructions("ENTRYPOINT")
    source = copied[json.loads(entrypoint)[-1]]
    assert (ROOT / source).is_file()
    assert f"!{source}" in (INFRA / "Dockerfile.dockerignore").read_text().split()
    template = json.loads((INFRA / "kubernetes" / "work-pool.json").read_text())
    pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert "command" not in container  # it would replace the entrypoint
    assert f"FOURNEE_WORKSPACE={container['workingDir']}" in dockerfile
    assert SERVICES["worker"]["command"][-1].endswith(f"exec {' '.join(WORKER)}\n")


def test_the_slurm_example_is_valid():
    example = yaml.safe_load((INFRA / "slurm" / "params.yaml").read_text())
    hardware = HardwareSettings.model_validate(example["experiments"]["on-slurm"]["hardware"])
    assert hardware.slurm.nodes == 2


@pytest.mark.parametrize("script", ["torchrun.sh", "slurm/pipeline.sbatch"])
def test_the_scripts_parse(script):
    assert subprocess.run(["bash", "-n", INFRA / script], check=False).returncode == 0


def test_the_image_is_given_every_file_that_the_package_ships():
    lines = (INFRA / "Dockerfile.dockerignore").read_text().splitlines()
    allowed = [ROOT.resolve() / line[1:] for line in lines if line.startswith("!")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    for file in project["tool"]["setuptools"]["package-data"]["fournee.tasks"]:
        assert any((ROOT / "tasks" / file).resolve().is_relative_to(path) for path in allowed), file


SPOT = yaml.safe_load((INFRA / "skypilot" / "spot.yaml").read_text("utf-8"))
OUTAGE, STOP, GATE, NOT_STORED = (
    kind.exit_code for kind in (TransientError, Stopped, GateError, NotStoredError)
)


def test_skypilot_installs_from_files_that_arrive_though_git_ignores_them(tmp_path):
    """The machine gets nothing of the workdir: only the files that the task names."""
    variables = {name: value for name, value in SPOT["envs"].items() if value}
    variables["WHEEL"] = "dist/fournee-9.9-py3-none-any.whl"
    for mount in SPOT["file_mounts"].items():
        target, source = (Template(path).substitute(variables) for path in mount)
        arrived = tmp_path / target.removeprefix("~/")
        arrived.parent.mkdir(parents=True, exist_ok=True)
        arrived.write_text(source)
    package, pins = map(Path, installed_by(SPOT["setup"], tmp_path, variables))
    assert (package.read_text(), pins.read_text()) == (variables["WHEEL"], "dist/constraints.txt")
    assert package.name == Path(variables["WHEEL"]).name  # installers read the version from it


def test_skypilot_starts_again_after_an_outage_or_a_stop_and_nothing_else():
    assert SPOT["resources"]["job_recovery"] == {"recover_on_exit_codes": [OUTAGE, STOP]}
    assert SPOT["envs"]["STORAGE"] is None  # so SkyPilot refuses a launch without it


@pytest.mark.parametrize(
    "codes",
    [[0], [GATE], [OUTAGE], [STOP], [NOT_STORED, OUTAGE, NOT_STORED, GATE], [NOT_STORED, 0]],
)
def test_a_skypilot_job_does_not_end_while_the_bucket_lacks_its_work(tmp_path, codes):
    programs = tmp_path / "fournee" / "bin"
    programs.mkdir(parents=True)
    (tmp_path / "codes").write_text("".join(f"{code}\n" for code in codes))
    ends_with_next_code = 'echo "$*" >> calls; exit $(sed -n "$(wc -l < calls)p" codes)'
    for name, script in {"fournee": ends_with_next_code, "sleep": ""}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    given = {"HOME": tmp_path, "PATH": f"{programs}:{os.defpath}", "STORAGE": "s3://bucket/lab"}
    job = subprocess.run(["bash", "-c", SPOT["run"]], cwd=tmp_path, env=given, check=False)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert (job.returncode, len(calls)) == (codes[-1], len(codes))
    assert "--set storage=s3://bucket/lab" in calls[0]
