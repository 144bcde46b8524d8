"""The prompts to distil on."""

import hashlib
import json
import random
import re
import tempfile
import tomllib
from array import array
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Self

import numpy as np

from treespec.diagnostics.bench import parse_prompt_lines
from treespec.errors import TreespecError
from treespec.utils.files import read_file_lines
from treespec_export.steps.warmup import built_in_prompts

_FILLINGS = 250  # how often each template is filled with random words; duplicates are dropped


class PromptPool:
    """The prompts in a shuffled order. They are kept in a temporary file, so there may be any number of them."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._file = path, tempfile.TemporaryFile()  # noqa: SIM115 (closed on leaving)
        offsets, digest = array("q"), hashlib.sha256()
        for text in (
            (entry["prompt"] for _, entry in parse_prompt_lines(read_file_lines(path), path))
            if path
            else _generate_built_in()
        ):
            offsets.append(self._file.tell())
            self._file.write(line := json.dumps(text).encode() + b"\n")
            digest.update(line)
        if len(offsets) < 2:
            raise TreespecError(
                f"{path} holds one prompt, and one is needed to test on. Add more, hundreds if you can."
            )
        self.digest, self._offsets = digest.hexdigest(), np.random.default_rng(0).permutation(offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> str:
        self._file.seek(self._offsets[index])
        return str(json.loads(self._file.readline()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()


def _generate_built_in() -> Iterator[str]:
    """Yield the built-in prompts. "{earlier}" is left in place, to be replaced by one of the model's answers."""
    parts, generator = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text("utf-8")), random.Random(0)
    words = {name: re.split(r",\s*", text.strip()) for name, text in parts["words"].items()}
    words |= {"number": list(map(str, range(2, 60))), "earlier": ["{earlier}"]}
    yield from built_in_prompts()
    for template in parts["templates"]:
        filled = [
            re.sub(r"\{(\w+)\}", lambda name: generator.choice(words[name[1]]), template) for _ in range(_FILLINGS)
        ]
        yield from filled if "{earlier}" in template else dict.fromkeys(filled)
