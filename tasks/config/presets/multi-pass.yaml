# large-batch for 25,000 steps, with SmolFactory's values.
extends: large-batch
train: {steps: 25000, batch_size: 120, lr: 3e-6, final_lr: 3e-7, warmup: 0.08}  # 2,000 steps
validation: {every: 1000}
checkpoint: {every: 2000, keep: 8}
tracking: {every: 50}
