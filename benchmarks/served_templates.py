"""Compares the prompts of llama-server and of Ollama with training's, under real chat templates.

    python -m benchmarks.served_templates [NAME or FILE]...

A NAME is one of TRL's templates. Each engine runs a scripted model, so this also shows whether it
parses calls and reasoning back. Exits with 1 if a Modelfile is written that Ollama runs otherwise.
"""

import logging
import sys
from pathlib import Path

from benchmarks.chat_templates import byte_tokenizer, templates
from fournee.training.errors import UserError
from fournee.training.exporting import gguf_files
from fournee.training.exporting.ollama import checks
from fournee.training.exporting.ollama.go_template import NoModelfile, go_template
from fournee.training.exporting.ollama.modelfile import Modelfile
from tests.training.exporting.chats import CHATS, source_for

NAMES = "smollm2 qwen3 llama3 llama3_1 mistral gemma gemma3"


def main() -> None:
    logging.disable(logging.WARNING)
    known, is_wrong = templates(), False
    for name in sys.argv[1:] or NAMES.split():
        template = known.get(name) or Path(name).read_text("utf-8")
        try:
            source = source_for(byte_tokenizer(template), CHATS)
        except UserError as error:
            print(f"{name}: not trained: {error}")
            continue
        faults = gguf_files.scripted_faults(source)
        print(f"{name}, {len(source.exchanges)} prompts")
        print(f"  llama-server: {f'refused: {faults[0]}' if faults else 'equal'}")
        try:
            faults = checks.scripted_faults(Modelfile(go_template(source), [], 0, 0), source)
        except NoModelfile as reason:
            print(f"  Ollama: refused: {reason}", flush=True)
            continue
        print(f"  Ollama: {f'WRONG: {faults}' if faults else 'equal'}", flush=True)
        is_wrong |= bool(faults)
    sys.exit(is_wrong)


if __name__ == "__main__":
    main()
