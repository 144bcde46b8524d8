"""Gives a child process its parent's simulated GPU."""

import json
import os

import simulated

_simulation = simulated.simulating(simulated.Machine(**json.loads(os.environ[simulated.VARIABLE])))
_simulation.__enter__()
