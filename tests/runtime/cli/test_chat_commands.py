"""The chat's commands, and the chat from a pipe."""

import json
from contextlib import nullcontext

import pytest

import treespec
from commands import assert_one_error, run_treespec, succeeded
from internals import engine_of
from scripted import reciting_model
from scripted_chat import answer
from treespec import TreespecError
from treespec.cli.conversation import COMMANDS, Conversation
from treespec.cli.multiline import join_fenced_lines


@pytest.fixture
def talk(capsys, tmp_path, monkeypatch):
    """Call it with lines, for what they print. Its `contents()` are the history's."""
    monkeypatch.chdir(tmp_path)
    conversation = Conversation(engine_of(reciting_model(answer)), {"system": None, "think": None}, interactive=False)

    def talk(*lines):
        for line in lines:
            conversation.take(line)
        return "".join(capsys.readouterr())

    talk.contents = lambda: [message["content"] for message in conversation._chat.messages]
    return talk


def test_help_lists_every_command(talk):
    assert [line.split()[0] for line in talk("/help").splitlines()[:-1]] == list(COMMANDS)


def test_turns_can_be_undone_retried_and_cleared(talk):
    talk("/system Be brief.", "one", "two", "/undo", "three", "/set max-tokens 2")
    assert talk("/retry").startswith("TH\nThe reply was cut off")
    assert talk.contents() == ["Be brief.", "one", "ONE", "three", "TH"]
    talk("/clear")
    assert talk("/system") == "Be brief.\n"
    talk('/system ""', "/set max_tokens default", "/usr/bin is a folder")
    assert talk.contents() == ["/usr/bin is a folder", "/USR/BIN IS A FOLDER"]


def conversation_with(model):
    return Conversation(engine_of(model), {"system": None, "think": None}, interactive=False)


@pytest.mark.parametrize(
    ("lines", "notice"),
    [
        (
            ["/set max_tokens 3", "hello"],
            "The reply was cut off at the token limit (3). Raise it with /set max_tokens.\n",
        ),
        (["endless"], "The reply was cut off because the context is full. A larger --context gives it more room.\n"),
        (["/set max_tokens 6", "hello"], ""),
        (["/set stop L", "hello"], ""),
    ],
)
def test_a_piped_chat_says_on_stderr_when_a_limit_cut_the_reply(capsys, lines, notice):
    conversation = conversation_with(reciting_model(answer, context=64))
    for line in lines:
        capsys.readouterr()
        conversation.take(line)
    output, errors = capsys.readouterr()
    assert (errors, "cut" in output) == (notice, False)
    conversation.take("/stats")
    assert (", cut off]" in capsys.readouterr().err) == bool(notice)


def test_set_shows_the_values_in_force(capsys):
    model = reciting_model(answer)
    engine_of(model)._defaults = {"temperature": 0.6, "top_p": 0.95}
    conversation = conversation_with(model)
    for line in ("/set top_p 0.5", "/set temperature 2", "/set temperature default", "/set stop END"):
        conversation.take(line)
    capsys.readouterr()
    conversation.take("/set")
    shown = dict(line.split(maxsplit=1) for line in capsys.readouterr().err.splitlines())
    expected = {"temperature": "0.6", "top_p": "0.5", "top_k": "0", "tree": "auto", "stop": "'END'", "seed": "none"}
    assert {name: shown[name] for name in expected} == expected
    assert shown["max_tokens"].startswith("until the context is full")


@pytest.mark.parametrize(("is_diffusion", "listed", "absent"), [(False, "tree", "refine"), (True, "refine", "tree")])
def test_set_lists_only_the_options_that_apply(capsys, sorter_bundle, is_diffusion, listed, absent):
    with treespec.load(sorter_bundle) if is_diffusion else nullcontext(reciting_model(answer)) as model:
        conversation = conversation_with(model)
        capsys.readouterr()
        conversation.take("/set")
        names = [line.split()[0] for line in capsys.readouterr().err.splitlines()]
        assert (listed in names, absent in names) == (True, False)
        with pytest.raises(TreespecError, match=f"The options are {', '.join(names)}.$"):
            conversation.take("/set colour red")
        conversation.take(f"/set {absent}")
        assert "does not apply" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% if not enable_thinking %}<think></think>{% endif %}[assistant]", "Thinking is on."),
        ("[assistant]", "cannot think"),
    ],
)
def test_think_says_whether_the_model_can(capsys, template, words):
    conversation_with(reciting_model(answer, template=template)).take("/think on")
    assert words in capsys.readouterr().err


def test_think_reaches_the_template(capsys):
    model = reciting_model(lambda prompt: prompt, template="{{ enable_thinking }}[assistant]")
    conversation = Conversation(engine_of(model), {"system": None, "think": None}, interactive=False)
    for line in ("/think", "a", "/think", "b", "/think ON", "c"):
        conversation.take(line)
    assert capsys.readouterr().out.split() == ["True", "False", "True"]


def test_the_later_of_an_effort_and_think_decides(capsys):
    model = reciting_model(lambda prompt: prompt, template="{{ enable_thinking }}{{ reasoning_effort }}[assistant]")
    conversation = Conversation(engine_of(model), {"system": None, "think": False}, interactive=False)
    for line in ("/set reasoning-effort high", "a", "/think", "b", "/think", "c"):
        conversation.take(line)
    assert capsys.readouterr().out.split() == ["Truehigh", "False", "Truehigh"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_goes_with_a_message(talk, tmp_path, encoding):
    (tmp_path / "my notes.txt").write_bytes("\r\ngrüß\r\ndich\r\n\r\n".encode(encoding))
    talk("/file my notes.txt", "read", '/file "my notes.txt" again', "alone", "/file my notes.txt and more")
    assert talk.contents()[::2] == ["read\n\ngrüß\ndich", "again\n\ngrüß\ndich", "alone", "and more\n\ngrüß\ndich"]


def test_a_docstring_does_not_end_a_message_of_several_lines(talk):
    code = 'def f():\n    """One."""\ndef g():\n    """Two\n    """'
    talk(*join_fenced_lines(f'"""\n{code}\n"""\n"""/etc"""'.split("\n")))
    assert talk.contents()[::2] == [code, "/etc"]


def test_a_retry_that_is_stopped_at_once_keeps_the_earlier_reply(monkeypatch):
    conversation = Conversation(engine_of(reciting_model(answer)), {"system": None, "think": None}, interactive=True)
    conversation.take("one")
    monkeypatch.setattr("treespec.cli.conversation.follow", lambda stream: stream.cancel() or list(stream)[-1].reply)
    conversation.take("/retry")
    assert [message["content"] for message in conversation._chat.messages] == ["one", "ONE"]


@pytest.mark.parametrize("command", [["chat"], ["serve", "--port", 0]])
def test_a_format_that_no_turn_could_use_is_refused_at_the_start(story_bundle, command):
    result = run_treespec(*command, story_bundle, "--regex", "(a")
    if "serve" in command:  # it gives its address before it loads
        result.stdout = result.stdout.partition("\n")[2]
    assert_one_error(result, "regex cannot be enforced")


def test_a_saved_chat_goes_on(talk):
    talk("/system Hi.", "one", "/save 模型 chat.json", "/system Other.", "two", "/load '模型 chat.json'", "three")
    assert talk.contents() == ["Hi.", "one", "ONE", "three", "THREE"]
    assert "All 3: 14 tokens" in talk("/stats")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/bogus", "no command"),
        ('"""never closed', "never ends"),
        ("/file nearly.txt", "context of 512"),
        ("/save", "Write it as"),
        ("/clear all", "Write it as"),
        ("/think maybe", "Write it as"),
        ("/set colour red", "no option"),
        ("/set temperature hot", "must be a number"),
        ("/set top_p 7", "from 0 to 1"),
        ("/set regex (", "cannot be enforced"),
        ("/set tree ddtree", "needs a neural drafter"),
        ("/file absent.txt", "absent.txt"),
        ("/file long.txt", "context of 512"),
        ("/file a\0b", "null character"),
        ("/load long.txt", "long.txt"),
        ("/load a\0b", "null character"),
        ("/save a\0b", "null character"),
        ("/save long.txt", "Choose another name"),
        ("/save long.txt/chat.json", "chat.json"),
        ("x" * 600, "context of 512"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_mistake_leaves_the_chat_as_it_was(talk, tmp_path, line, words):
    (tmp_path / "long.txt").write_text("x" * 600)
    (tmp_path / "nearly.txt").write_text("x" * 500)
    talk("one")
    with pytest.raises(TreespecError, match=words):
        talk(line)
    talk("two")
    assert talk.contents() == ["one", "ONE", "two", "TWO"]
    assert (tmp_path / "long.txt").read_text() == "x" * 600


def test_chat_from_a_pipe_goes_on_after_a_refused_turn(story_bundle, stories):
    lines = [stories[0]["prompt"], "", "/clear", "x " * 600, stories[1]["prompt"], "/exit", "never read"]
    result = run_treespec("chat", story_bundle, stdin="\r\n".join(lines).encode("utf-8-sig"))
    assert result.stdout.splitlines() == [story["greedy_text"].removesuffix("<|im_end|>") for story in stories[:2]]
    assert (result.returncode, result.stderr.count("Error: The prompt has")) == (1, 1)


def test_chat_says_when_it_drops_turns(story_bundle, stories, tmp_path):
    lines = "\n".join([*(story["prompt"] for story in stories), f"/save {tmp_path / 'chat.json'}"])
    arguments = ["--context", 128, "--max-tokens", 20, "--system", "Tell."]
    result = run_treespec("chat", story_bundle, *arguments, stdin=lines.encode())
    assert succeeded(result).count("\n") >= 6
    assert "The context is full, so the oldest" in result.stderr
    first, *turns = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert first == {"role": "system", "content": "Tell."}
    assert [turn["content"] for turn in turns[::2]] == [story["prompt"] for story in stories]
