# nanochat's depth 10: an hour of pretraining on one A100.
model: {depth: 10}
tokenizer: {vocab_size: 32768, characters: 1000000000}
data:
  source: karpathy/fineweb-edu-100b-shuffle
  limit: {shards: 14}
  size: {rows: 750000, tokens_per_row: 1040}
  validation_size: 0.06
  test_size: 0.01
  max_length: 2048
train: {steps: 1500, batch_tokens: 524288, lr: 0.02, warmup: 0, weight_decay: 0}
validation: {every: 300, tokens: 41943040}
