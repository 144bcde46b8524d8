"""The ways of turning a prompt into tokens. Each implements the `Decoder` protocol of base.py."""
