# French bakery orders on SmolLM2-135M-Instruct: a few minutes on a CPU.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  source: examples/demo/orders.jsonl
  system_prompt: Boulangerie
  max_length: 128
  validation_size: 16
  test_size: 60
train: {steps: 20, batch_size: 8, lr: 1e-4, warmup: 3}
validation: {every: 10}
evaluate: {metrics: [exact_match], max_new_tokens: 28}
generate: {file: examples/demo/tests.jsonl, max_new_tokens: 28}
# It is meant for one narrow task, so it may drift further than the usual 0.2.
gates: {min_tests: 0.8, beats_base: true, max_drift: 0.6}
