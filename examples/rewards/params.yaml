# A few minutes of GRPO on a CPU: the model learns to pick the right count out of an order, and stop.
# The data is model-written. Its `answer` and `count` columns only score the model's own answers.
#   fournee init && fournee run orders
experiments:
  orders:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    data:
      source: orders.jsonl
      system_prompt: Answer the question in a few words.
      validation_size: 32
      test_size: 64
    train:
      rewards: {"reward.py:right_count": 1, token_f1: 0.5}
      sampling: {max_new_tokens: 16}
      steps: 16
      batch_size: 4
      lr: 1e-5
    validation: {every: 8}
    generate: {max_new_tokens: 16}
