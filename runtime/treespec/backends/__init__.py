"""Running a model's forward pass on a device. base.py has the protocol."""
