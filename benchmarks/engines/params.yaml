# Added to the experiments of a new workspace, beside the demo.
lora:
  extends: demo
  model: {lora: {rank: 16}}
  train: {steps: 14, lr: 1e-3}
  validation: {every: never}
  checkpoint: {every: never}
new-tokens:
  extends: demo
  model: {name: HuggingFaceTB/SmolLM2-135M, lora: {rank: 16}}
  tokenizer: {special_tokens: ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]}
  data: {template: new-tokens.jinja}
  train: {steps: 30, batch_size: 4, lr: 2e-3}
  validation: {every: never}
  checkpoint: {every: never}
