"""Supervised fine-tuning and pretraining: the mean cross-entropy of a step's targets."""

from .base import CrossEntropy


class SFT(CrossEntropy):
    name = "sft"
    train_keys = ("replay",)
    learns_from = default_for = "answers"
    imitates_answers = True
    fixed_lr_reason = None
    useful_epochs = 4  # further repeats add little (arXiv 2305.16264)
