"""Drafters propose the tokens that the model is likely to write next. A wrong draft costs time, but changes no text."""
