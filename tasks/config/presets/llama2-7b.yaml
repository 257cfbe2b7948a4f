# ChemLactica's pretraining of Llama 2 7B. Set data.source to your molecules.
model:
  family: llama
  dropout: 0.1
  config:
    num_hidden_layers: 32
    hidden_size: 4096
    num_attention_heads: 32
    num_key_value_heads: 32
    intermediate_size: 11008
    max_position_embeddings: 4096
tokenizer: {vocab_size: 32000, special_tokens: ["</s>", "[START_SMILES]", "[END_SMILES]"]}
data:
  source: molecules.csv
  format: "[START_SMILES]{smiles}[END_SMILES]"
  size: {rows: 100000000, tokens_per_row: 50}  # a guess, for plans on paper
  separator: "</s>"
  max_length: 2048
train:
  batch_tokens: 500000
  lr: 3e-5
  warmup: 500
  schedule: linear
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 0.1
checkpoint: {keep: 4}
