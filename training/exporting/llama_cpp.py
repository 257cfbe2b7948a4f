"""Finding llama.cpp's programs, and running those that work on files."""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ..errors import UserError
from .causes import cause_lines

_HOME = "~/.local/share/fournee/llama.cpp"
# conda-forge's later builds leave the converter out.
INSTALL = f"micromamba create --yes --prefix {_HOME} --channel conda-forge llama.cpp=8646"
DO_WITHOUT = "remove export.gguf: `fournee serve` works without it."
CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
SERVER, TOKENIZER = "llama-server", "llama-tokenize"


def program(name: str) -> Path:
    """Those beside the converter come first, so that all are of one build."""
    folders = [*os.get_exec_path(), Path(_HOME, "bin").expanduser()]
    folders.sort(key=lambda folder: not Path(folder, CONVERTER).is_file())
    if found := shutil.which(name, os.R_OK, os.pathsep.join(map(str, folders))):
        return Path(found).absolute()
    raise UserError(f"GGUF files need llama.cpp, and {name} is missing. Install it:\n  {INSTALL}")


def require_llama_cpp() -> None:
    for name in (CONVERTER, QUANTIZER, SERVER, TOKENIZER):
        program(name)
    if not (find_spec("gguf") and find_spec("sentencepiece")):
        raise UserError(
            "llama.cpp's converter needs the gguf and sentencepiece packages. Install Fournée "
            "with its `serve` extra, or run `pip install gguf sentencepiece`."
        )


def sampling_options(temperature: float) -> str:
    """The decoding of the generation tests. llama-server ignores what a file says of it."""
    return f"--temp {temperature:g}" + " --top-k 0 --top-p 1 --min-p 0" * (temperature > 0)


def convert(folder: Path, file: Path, *options: str) -> None:
    command = [sys.executable, program(CONVERTER), folder, "--outfile", file, *options]
    _run(command, "llama.cpp cannot convert this model")


def quantize(source: Path, file: Path, quantization: str, metadata: dict[str, str]) -> None:
    """`metadata` replaces the file's own. Its values are written as `TYPE:VALUE`."""
    overrides = [part for pair in metadata.items() for part in ("--override-kv", "=".join(pair))]
    command = [program(QUANTIZER), *overrides, source, file, quantization]
    _run(command, f"llama.cpp cannot make a {quantization} file of this model")


def tokenize(file: Path, text: str) -> list[int]:
    command = [program(TOKENIZER), "--model", file, "--ids", "--stdin", "--no-escape"]
    return json.loads(_run(command, "llama.cpp cannot use this model's tokenizer", text))


def _run(command: list[str | Path], failure: str, text: str = "") -> str:
    ended = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if not ended.returncode:
        return ended.stdout.decode(errors="replace")
    said = "; ".join(cause_lines(ended.stderr.decode(errors="replace")))
    if ended.returncode == -signal.SIGKILL:
        raise UserError(f"{failure}: it was killed, most likely for lack of memory.")
    raise UserError(f"{failure} ({said}). If that is not a fault of this machine, {DO_WITHOUT}")
