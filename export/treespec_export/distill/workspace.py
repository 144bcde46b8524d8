"""A distillation's output folder. Until the job is done it also holds `training/`, from which the job can resume."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from treespec.bundle.hashing import describe_file
from treespec.errors import TreespecError
from treespec.utils.files import error_class_for, write_atomically
from treespec.utils.records import FileFormat, read_versioned

FORMAT = FileFormat("treespec-distillation", 1, "a distillation's checkpoint")
RECORD = "distillation.json"

_MAX_NUMBER = (
    10**15
)  # of seconds, steps or tokens. The job's random seed, a thousand times its steps, must fit in 64 bits


@dataclass(frozen=True)
class Evaluation:
    """The drafter's quality on the held-out answers, at one point of the training."""

    seconds: float
    trained_tokens: int  # the tokens that began a training block, counted each time
    tokens_per_round: float


@dataclass(frozen=True)
class Shard:
    """A file of the target model's answers."""

    name: str
    tokens: int


@dataclass
class Record:
    """How far a job has come. It is stored in the training checkpoint."""

    identity: dict[str, str]  # digests of what must stay the same when it resumes
    budget: float  # in seconds
    seconds: float
    held_out: int  # how many of the pool's first prompts are kept for evaluation
    prompts_used: int  # how many of the other prompts were answered, counting repeats
    shards: list[Shard]  # the first has the held-out answers
    training_began: float | None
    steps: int
    trained_tokens: int
    history: list[Evaluation]
    shard_hashes: dict[str, str] = field(default_factory=dict)  # by name. The first release did not store them

    def __post_init__(self) -> None:
        numbers = {name: getattr(self, name) for name in ("budget", "seconds", "held_out", "prompts_used", "steps")}
        numbers |= {"training_began": self.training_began or 0, "trained_tokens": self.trained_tokens}
        for name, number in numbers.items():
            if not 0 <= number < _MAX_NUMBER:
                raise ValueError(f"{name} is out of range")
        if not all(0 < shard.tokens < _MAX_NUMBER for shard in self.shards):
            raise ValueError("a shard's tokens are out of range")
        if self.training_began is not None and (len(self.shards) < 2 or self.training_began > self.seconds):
            raise ValueError("training_began does not fit the answers")


class Workspace:
    """The output folder, with the record of any unfinished job in it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.training = folder, folder / "training"
        self.checkpoint = self.training / "checkpoint.safetensors"
        self.record, self.is_done = Record({}, 3600.0, 0.0, 0, 0, [], None, 0, 0, []), False
        with self.wrap_errors():
            if self.checkpoint.is_file():
                self.record = self._read_record()
            elif (folder / RECORD).is_file():
                raise TreespecError(f"{folder} already holds a finished drafter. Choose another folder.")
            elif folder.exists() and not (self.training / "lock").exists() and any(folder.iterdir()):
                raise TreespecError(f"{folder} is not empty, so it was left as it is. Choose another folder.")

    def _read_record(self) -> Record:
        with safe_open(self.checkpoint, "numpy") as file:
            content, has_tensors = (file.metadata() or {}).get("record", "{}"), bool(file.keys())
        record = read_versioned(Record, self.checkpoint, FORMAT, f"Delete {self.folder} to start again.", content)
        if record.steps and not has_tensors:
            raise ValueError("the checkpoint has no tensors")
        for shard in record.shards:
            if not (path := self._shard_path(shard)).is_file():
                raise ValueError(f"{path.name!r} is missing")
            if shard.name in record.shard_hashes and describe_file(path).sha256 != record.shard_hashes[shard.name]:
                raise ValueError(f"{path.name!r} is not the file that was written")
        return record

    def _shard_path(self, shard: Shard) -> Path:
        return self.training / Path(shard.name).name

    def require_same(self, identity: dict[str, str]) -> None:
        """Raise unless an unfinished job in the folder had the same `identity`, and record it."""
        for name, earlier in self.record.identity.items():
            if identity.get(name) != earlier:
                raise TreespecError(
                    f"{self.folder} holds an unfinished job, which differs in the {name}. "
                    "Repeat that job's command, or choose another folder."
                )
        self.record.identity = identity

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder for this job. Afterwards remove `training/`, if the job is done or has nothing to resume."""
        with self.wrap_errors():
            self.training.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.training / "lock").acquire(blocking=False)
            except Timeout:
                raise TreespecError(f"Another job is writing {self.folder}. Wait, or choose another folder.") from None
        try:
            with lock:
                for leftover in (*self.folder.glob(".*.partial"), *self.training.glob(".*.partial")):
                    leftover.unlink()
                yield
        finally:
            if self.is_done or len(self.record.shards) < 2:
                # The checkpoint goes first, so that an interrupted clean-up cannot leave it without its answers.
                self.checkpoint.unlink(missing_ok=True)
                shutil.rmtree(self.training, ignore_errors=True)

    def metadata(self) -> dict[str, str]:
        """Return the record as the checkpoint's metadata, so that it is replaced together with the tensors.

        New shards are hashed for it, so that a job which resumes notices if one is damaged.
        """
        with self.wrap_errors():
            for shard in self.record.shards:
                if shard.name not in self.record.shard_hashes:
                    self.record.shard_hashes[shard.name] = describe_file(self._shard_path(shard)).sha256
        return {"record": json.dumps(FORMAT.header | asdict(self.record))}

    def write_drafter(self, config: dict[str, Any], tensors: bytes) -> None:
        """Write the finished drafter's weights and config, and a summary of its training."""
        write_atomically(self.folder / "model.safetensors", memoryview(tensors))
        write_atomically(self.folder / "config.json", json.dumps(config, indent=2) + "\n")
        summary = {"answer_tokens": sum(shard.tokens for shard in self.record.shards[1:]), "steps": self.record.steps}
        history = list(map(asdict, self.record.history))
        write_atomically(
            self.folder / RECORD, json.dumps(FORMAT.header | summary | {"history": history}, indent=1) + "\n"
        )

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Turn an error in reading or writing the folder into a TreespecError."""
        try:
            yield
        except OSError as error:
            raise error_class_for(error)(
                f"Cannot use {self.folder}: {error.strerror or error}. Choose another folder."
            ) from None
        except (SafetensorError, ValueError, LookupError) as error:  # the last for a tensor that is missing
            raise TreespecError(f"{self.training} is damaged ({error}). Delete {self.folder} to start again.") from None
