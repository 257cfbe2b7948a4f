# galactica-125m with 6.7B parameters.
extends: galactica-125m
model:
  config: {num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32, ffn_dim: 16384}
train: {lr: 1.2e-4}
