"""Drafters that need no neural network: they draw on the text so far, and on logits that the model has computed."""
