"""Fine-tune a chat model. The same file runs on one device or under torchrun.

python examples/library/language_model.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl tuned
"""

import sys

from fournee.training import Trainer, load, load_tokens

name, chats, folder = sys.argv[1:]
model, tokenizer = load(name)
tokens = load_tokens(chats, tokenizer, max_length=256)
trainer = Trainer(model, tokens.train, tokens.validation, steps=20, batch_size=8, lr=2e-4)
trainer.train()
trainer.save(folder, tokenizer)

if trainer.leads:
    before, *_, after = trainer.history.validations
    print(f"Validation loss: {before.loss:.3f} before, {after.loss:.3f} after")
