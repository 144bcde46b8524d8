"""From logits to a token: sampling, grammars and log-probabilities."""
