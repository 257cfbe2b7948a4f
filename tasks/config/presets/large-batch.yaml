# French fine-tuning of SmolLM3-3B on one to four A100s, with SmolFactory's values.
model: {name: HuggingFaceTB/SmolLM3-3B}
data:
  source: legmlai/openhermes-fr
  drop_if: [bad_entry, bad_prompt_detected, bad_response_detected]
  max_bad_rows: 0.01
  size: {rows: 799875, tokens_per_row: 513}
  validation_size: 0.01
  test_size: 0.01
  max_length: 8192
  system_prompt: Tu es un assistant utile et précis. Tu réponds en français.
  template_options: {enable_thinking: false}
train:
  steps: 8000
  batch_size: 128
  lr: 5e-6
  final_lr: 5e-7
  warmup: 0.125  # 1,000 steps, and fewer in a shorter run
  schedule: cosine
  precision: bf16
validation: {every: 500}
checkpoint: {every: 1000, keep: 5}
tracking: {every: 25}
hardware: {compile: "on", workers: 8, prefetch: 2}
