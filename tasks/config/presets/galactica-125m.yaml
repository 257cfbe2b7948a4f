# ChemLactica's pretraining of 125M parameters. Set data.source to your molecules.
model:
  family: opt
  dropout: 0.1
  config: {num_hidden_layers: 12, hidden_size: 768, num_attention_heads: 12, ffn_dim: 3072}
tokenizer: {vocab_size: 50000, special_tokens: ["</s>", "[START_SMILES]", "[END_SMILES]"]}
data:
  source: molecules.csv
  format: "[START_SMILES]{smiles}[END_SMILES]"
  size: {rows: 100000000, tokens_per_row: 50}  # a guess, for plans on paper
  separator: "</s>"
  max_length: 2048
train:
  batch_tokens: 500000
  lr: 1.4e-3
  warmup: 500
  schedule: linear
  betas: [0.9, 0.95]
  weight_decay: 0.1
checkpoint: {keep: 4}
