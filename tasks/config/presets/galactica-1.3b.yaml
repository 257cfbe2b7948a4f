# galactica-125m with 1.3B parameters.
extends: galactica-125m
model:
  config: {num_hidden_layers: 24, hidden_size: 2048, num_attention_heads: 32, ffn_dim: 8192}
