"""From a model's name to running requests: loading it on a backend, preparing requests, and scheduling them."""
