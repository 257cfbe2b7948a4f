# LoRA on SmolLM2-135M-Instruct. Set data.source.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
data: {source: examples/demo/orders.jsonl, max_length: 1024}
