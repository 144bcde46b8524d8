"""A diffusion model behind run, chat, serve and bench, and the scoring of answers."""

import json
import sys

import openai
import pytest

import treespec
from commands import assert_one_error, run_treespec, succeeded
from servers import client_of, serving
from treespec import TreespecError
from treespec.diagnostics.bench import is_right, read_prompts

PROMPT, DRAFT, ANSWER = "glynoiyxxyidpoagr", "adggiilnoorxxxyyy", "adggiilnooprxxyyy"
GOLDEN = ["--block-length", 8, "--max-tokens", 24]


def test_pipes_get_final_text_alone(sorter_bundle):
    options = [*GOLDEN, "--refine", "global"]
    assert succeeded(run_treespec("run", sorter_bundle, PROMPT, *options)) == f"{ANSWER}\n"
    reply = json.loads(succeeded(run_treespec("run", sorter_bundle, PROMPT, *options, "--json")))
    assert (reply["text"], reply["passes"], reply["draft_passes"]) == (ANSWER, 2, 22)
    assert not reply.keys() & {"accepted", "tree_sizes"}
    turns = f"{PROMPT}\n/clear\n/set refine-passes 0\n{PROMPT}\n".encode()
    assert succeeded(run_treespec("chat", sorter_bundle, *options, stdin=turns)) == f"{ANSWER}\n{DRAFT}\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_the_draft_and_then_its_corrections(sorter_bundle):
    from terminals import Terminal

    with Terminal("-m", "treespec", "chat", sorter_bundle, *GOLDEN, "--refine", "global", "--no-history") as terminal:
        lines = terminal.enter(PROMPT).splitlines()
    assert lines[1:3] == [ANSWER, f"[corrected '{DRAFT}' -> '{ANSWER}']"]
    assert "22 + 2 passes" in lines[3]
    assert terminal.received.index(f"\x1b[2m{DRAFT}".encode()) < terminal.received.index(f"33m{ANSWER}".encode())


def test_the_server_sends_final_text_alone(sorter_bundle):
    request = {"model": "", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 24, "presence_penalty": 0}
    with treespec.load(sorter_bundle) as model, serving(model, block_length=8, refine="global", refine_passes=3) as url:
        create = client_of(url).chat.completions.create
        pieces = [chunk.choices[0].delta.content for chunk in create(**request, stream=True)]
        assert list(filter(None, pieces)) == [ANSWER]
        assert create(**request, extra_body={"refine_passes": 0}).choices[0].message.content == DRAFT
        assert create(**request, extra_body={"refine": "off"}).choices[0].message.content == ANSWER
        with pytest.raises(openai.BadRequestError, match="does not apply to a diffusion model") as raised:
            create(**request, logprobs=True)
        assert raised.value.param == "logprobs"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["run", PROMPT, "--tree", "goose"], "does not apply to a diffusion model"),
        (["run", PROMPT, "--trace", "page.html"], "--trace shows trees"),
        (["bench", "--tree", "auto"], "no trees to compare"),
    ],
)
def test_the_commands_refuse_trees(sorter_bundle, tmp_path, command, words):
    assert_one_error(run_treespec(command[0], sorter_bundle, *command[1:], cwd=tmp_path), words)


def test_bench_shows_that_refinement_lifts_the_small_model(sorter_bundle, data):
    command = ["bench", sorter_bundle, "--prompts", data / "sorters/questions.jsonl", *GOLDEN]
    methods = json.loads(succeeded(run_treespec(*command, "--json")))["methods"]
    found = {name: (own["accuracy"], own["draft_passes"], own["passes"]) for name, own in methods.items()}
    assert (found["model"], found["drafter"]) == ((0.88, 0, 6.28), (0.4, 6.76, 0))
    assert found["drafter -> model"] == found["drafter -> model, local"] == (0.9, 6.76, 1.62)
    assert (found["model -> model"][1], found["masks -> model"][1]) == (5.8, 0)


def test_bench_scores_an_ordinary_model_too(story_bundle, stories, tmp_path):
    ending = stories[0]["greedy_text"].removesuffix("<|im_end|>").split()[-2:]
    lines = [{"answer": " ".join(ending)}, {"answer": 7}, {}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": stories[0]["prompt"], **line}) for line in lines))
    table = succeeded(run_treespec("bench", story_bundle, "--prompts", path, "--tree", "goose"))
    assert table.endswith("Accuracy: off 0.50, goose 0.50\n")
    path.write_text('\n{"prompt": "a", "answer": [1]}')
    with pytest.raises(TreespecError, match=r"Line 2.*neither text nor a number"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("So she has $1,250.00 left.", "1250", True),
        ("18 - 9 is 9, and then 7", "9", False),
        ("It is -3.", "3", False),
        ("10-3", "3", True),
        ("\N{MINUS SIGN}5, or .5, or 1/5", "5", False),
        ("It is .5", "1/2", True),
        ("-$5", "-5", True),
        ("\\boxed{B}", "B", True),
        ("答案是北京。", "北京", True),
        ("No idea", "3", False),
        ("The capital is **New  York**.", "new york", True),
        ("aabc", "abc", False),
        ("abc d", "abc", False),
    ],
)
def test_an_answer_is_the_last_number_or_the_last_words(reply, answer, expected):
    assert is_right(reply, answer) == expected
