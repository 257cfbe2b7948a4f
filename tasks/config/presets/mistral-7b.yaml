# ChemLactica's pretraining of Mistral 7B. Set data.source to your molecules.
model:
  family: mistral
  dropout: 0.1
  config:
    num_hidden_layers: 32
    hidden_size: 4096
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 14336
    sliding_window: 512
    rope_parameters: {rope_type: default, rope_theta: 10000}
tokenizer: {vocab_size: 32000, special_tokens: ["</s>", "[START_SMILES]", "[END_SMILES]"]}
data:
  source: molecules.csv
  format: "[START_SMILES]{smiles}[END_SMILES]"
  size: {rows: 100000000, tokens_per_row: 50}  # a guess, for plans on paper
  separator: "</s>"
  max_length: 2048
train:
  batch_tokens: 500000
  lr: 5e-4
  warmup: 2000
  schedule: linear
  betas: [0.9, 0.95]
  weight_decay: 0.1
checkpoint: {keep: 4}
