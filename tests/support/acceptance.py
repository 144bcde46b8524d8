"""Measuring how many tokens a loaded model gets from each round."""

import numpy as np


def tokens_per_round(model, prompts, max_tokens=100, **options):
    accepted = []
    for prompt in prompts:
        model.reset()  # or the n-gram drafter would remember the earlier stories
        accepted += model.generate(prompt, max_tokens=max_tokens, **options).accepted
    return np.mean(accepted)
