"""`treespec-distill` as a user runs it. The jobs are far too short to learn much."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import treespec
from commands import assert_one_error, run_module, succeeded
from treespec import TreespecError
from treespec.utils.progress import no_progress
from treespec_export.distill.plan import make_plan
from treespec_export.distill.prompts import PromptPool
from treespec_export.distill.workspace import Workspace

MODULE = "treespec_export.distill"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, or gloo on loopback")


@pytest.fixture
def arguments(data, tmp_path):
    return [data / "storyteller", "-o", tmp_path / "drafter", "--prompts", data / "storyteller.jsonl"]


def history_of(folder):
    return json.loads((folder / "distillation.json").read_text())["history"]


def stopped_after(words, number, arguments):
    command = [sys.executable, "-m", MODULE, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            said = [next(line for line in job.stderr if words in line)]
            time.sleep(0.3)
            job.send_signal(number)
            return job.wait(60), "".join([*said, *job.stderr])
        finally:
            job.kill()


@posix
def test_a_job_goes_on_after_a_kill_and_after_ctrl_c(arguments, data, stories, tmp_path):
    folder = tmp_path / "drafter"
    stopped_after("Training...", signal.SIGKILL, [*arguments, "--minutes", 600])
    answers = {path: path.stat().st_mtime_ns for path in folder.glob("training/answers-*")}
    status, said = stopped_after("Training...", signal.SIGINT, arguments)
    record = Workspace(folder).record
    assert (status, "The same command goes on" in said, record.steps > 0, record.budget) == (130, True, True, 36_000)
    assert len(answers) > 1 and answers == {path: path.stat().st_mtime_ns for path in answers}

    assert_one_error(run_module(MODULE, *arguments, "--no-head"), "unfinished job", "drafter's sizes")
    result = run_module(MODULE, *arguments, "--minutes", 0.01)
    assert "Held-out tokens a round" in succeeded(result) and f"and {record.steps} steps" in result.stderr
    assert "An estimate" in result.stderr.splitlines()[-1]
    assert history_of(folder)[-1]["trained_tokens"] > record.trained_tokens
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "distillation.json", "model.safetensors"]
    assert_one_error(run_module(MODULE, *arguments), "already holds a finished drafter")
    with treespec.load(data / "storyteller", drafter=folder, backend="cpu") as model:
        replies = [model.generate(stories[0]["prompt"], tree=rule).token_ids for rule in ("off", "dartree")]
    assert replies[0] == replies[1]


# The processes meet through a file, so that nothing listens beyond loopback.
RANKED = """
import os, sys, torch
from treespec_export.distill import cli, trainer
torch.distributed.init_process_group("gloo", f"file://{sys.argv.pop()}", rank=int(os.environ["RANK"]), world_size=2)
step = trainer.Trainer.step
def watched(self, batch, done):
    anchors = step(self, batch, done)
    print(anchors, batch.tokens.sum().item(), sum(each.sum().item() for each in self.drafter.parameters()))
    return anchors
trainer.Trainer.step = watched
cli.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_train_one_drafter_on_different_answers(data, tmp_path):
    command = [sys.executable, "-c", RANKED, data / "storyteller", "-o", tmp_path / "drafter", "--minutes", "0.1"]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    jobs = [
        subprocess.Popen(
            [*command, "--max-tokens", "30", tmp_path / "meeting"],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [job.communicate(timeout=300)[0].splitlines() for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0]
    assert outputs[0].pop().startswith("Held-out")
    (anchors, texts, weights), (other_anchors, other_texts, other_weights) = (
        zip(*map(str.split, lines), strict=True) for lines in outputs
    )
    assert weights == other_weights and texts != other_texts
    assert history_of(tmp_path / "drafter")[-1]["trained_tokens"] == sum(map(int, anchors + other_anchors))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n', "Line 3"),
        ('{"prompt": "a"}\r\n{"text": "b"}', "Line 2"),
        ('{"prompt": " "}', "Line 1"),
        ('{"prompt": "a", "answer": [1], "group": 2}\n{"prompt": "caf\xe9"}', "Line 2 of"),
        ("\n\n", "holds no prompts"),
        ('{"prompt": "a"}', "holds one prompt"),
    ],
)
def test_a_bad_prompt_file_is_refused_before_anything_is_written(arguments, tmp_path, text, words):
    (tmp_path / "prompts.jsonl").write_text(text, "latin-1")
    assert_one_error(run_module(MODULE, *arguments[:-1], tmp_path / "prompts.jsonl"), words)
    assert not (tmp_path / "drafter").exists()


def test_prompts_that_are_all_too_long_leave_nothing_behind(arguments, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(f"{json.dumps({'prompt': 'x ' * 900})}\n" * 3)
    assert_one_error(run_module(MODULE, *arguments[:-1], tmp_path / "prompts.jsonl"), "no answer to learn from")
    assert not any((tmp_path / "drafter").iterdir())


def test_prompts_that_are_too_long_are_left_out_even_where_they_would_be_held_out(arguments, tmp_path):
    prompts = ["x " * 900] * 6
    for place in np.random.default_rng(0).permutation(6)[-2:]:  # those that the pool gives last
        prompts[place] = "Tell me about Eli and the bee."
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
    result = run_module(MODULE, *arguments[:-1], tmp_path / "prompts.jsonl", "--minutes", 0.01)
    assert succeeded(result) and "were left out: 4." in result.stderr


def test_other_models_and_folders_are_refused(data, tmp_path, story_bundle):
    def plan(model, folder):
        with PromptPool(data / "storyteller.jsonl") as pool:
            return make_plan(str(model), folder, pool, no_progress, True, None, None, 64, 4)

    for model, words in [(story_bundle, "is a bundle"), (data / "sorters/small", "diffusion")]:
        with pytest.raises(TreespecError, match=words):
            plan(model, tmp_path / "new")
    with pytest.raises(TreespecError, match="not empty"):
        plan(data / "storyteller", data / "storyteller")
    workspace = plan(data / "storyteller", tmp_path / "new").workspace
    with workspace.locked(), pytest.raises(TreespecError, match="Another job"), Workspace(workspace.folder).locked():
        pass
    workspace.training.mkdir()
    workspace.checkpoint.write_text("cut short")
    with pytest.raises(TreespecError, match="damaged"):
        plan(data / "storyteller", workspace.folder)
