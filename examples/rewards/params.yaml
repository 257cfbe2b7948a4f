# A few minutes of GRPO on a CPU. The `answer` column only checks the model's own answers.
# The data is model-written. Read the answers in the report: so short a run mostly teaches the model
# to drop its preamble and restate the order, which raises the reward without solving the task.
#   fournee init && fournee run orders
experiments:
  orders:
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    data: {source: orders.jsonl, system_prompt: Answer in one word., validation_size: 32, test_size: 64}
    train:
      rewards: {final_number: 1, "reward.py:brief": 0.5}
      sampling: {max_new_tokens: 12}
      steps: 12
      batch_size: 4
      lr: 2e-5
    validation: {every: 6}
    generate: {max_new_tokens: 12}
