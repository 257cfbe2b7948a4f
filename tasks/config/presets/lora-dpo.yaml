# DPO on the export of lora, which is trained first if it has to be. Set data.source.
model: {experiment: lora, lora: {rank: 16, alpha: 32}}
data: {source: examples/demo/pairs.jsonl, max_length: 1024}
train: {passes: 1, batch_size: 8, lr: 5e-5, sft_weight: 0.2}
