import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from checkpoints import make_checkpoint
from commands import assert_one_error, run_export, run_treespec, succeeded
from treespec import TreespecError
from treespec.bundle.manifest import Bundle
from treespec.cli import terminal
from treespec.core.options import DIFFUSION_OPTIONS
from treespec.diagnostics.bench import BenchPrompt, Timing, summarise, take_turns
from treespec.profiling.profile import Profile
from treespec.utils.progress import no_progress
from treespec_export import pipeline
from treespec_export.steps import model_files

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX terminals or signals")
ENDLESS = ["--temperature", "100", "--top-k", "30", "--seed", "1", "--tree", "off"]


def text_of(story):
    return story["greedy_text"].removesuffix("<|im_end|>")


def test_run_prints_the_reply_alone(story_bundle, stories):
    assert succeeded(run_treespec("run", story_bundle, stories[0]["prompt"])) == text_of(stories[0]) + "\n"


def test_run_tells_a_script_only_of_a_cut_that_it_did_not_ask_for(story_bundle, stories):
    result = run_treespec("run", story_bundle, stories[0]["prompt"], "--max-tokens", 3)
    assert text_of(stories[0]).startswith(succeeded(result).removesuffix("\n"))
    assert "cut off" not in result.stderr
    result = run_treespec("run", story_bundle, stories[0]["prompt"], "--context", len(stories[0]["prompt_ids"]) + 3)
    assert "cut off because the context is full" in result.stderr


@pytest.mark.parametrize("command", ["run", "chat"])
def test_help_lists_the_diffusion_options_apart(command):
    everyday, diffusion = succeeded(run_treespec(command, "--help")).split("Options for diffusion models:")
    flags = re.findall(r"^  --([a-z-]+)", diffusion, re.MULTILINE)
    assert [flag.replace("-", "_") for flag in flags] == list(DIFFUSION_OPTIONS)
    assert ("--temperature" in everyday, "--help" in everyday, "--refine" in everyday) == (True, True, False)


def test_run_json_has_the_documented_fields(story_bundle, stories, empty_home):
    arguments = ["--json", "--tree", "goose", "--budget", 7, "--stop", "zebra", "--stop", " green", "--no-think"]
    reply = json.loads(succeeded(run_treespec("run", story_bundle, stories[0]["prompt"], *arguments)))
    assert " ".join(reply) == (
        "text token_ids finish_reason prompt_tokens cached_tokens accepted tree_sizes prefill_s decode_s backend"
        " thinking answer"
    )
    assert (reply["text"], reply["finish_reason"]) == (text_of(stories[0]).partition(" green")[0], "stop")
    assert max(reply["tree_sizes"]) == 8


def test_run_reports_its_estimated_speedup_wherever_a_profile_is_at_hand(story_bundle, empty_home):
    def reported(*options):
        result = run_treespec("run", story_bundle, "Hi", "--max-tokens", 20, "--json", "--stats", *options)
        reply, shown = json.loads(result.stdout), re.findall(r"est\. ([\d.]+)x plain", result.stderr)
        assert " tokens/s" in result.stderr
        assert shown == ([f"{reply['estimated_speedup']:.1f}"] if "estimated_speedup" in reply else [])
        return bool(shown)

    assert not reported("--budget", 3) and not (empty_home / "profiles").exists()
    assert [reported(), reported("--budget", 3), reported("--tree", "off")] == [True, True, False]


def test_every_sampling_flag_reaches_the_sampler(story_bundle, storyteller):
    options = {"temperature": 4.0, "top_k": 50, "top_p": 0.95, "min_p": 0.02, "seed": 7, "max_tokens": 40}
    options |= {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": -1.0, "system": "Count."}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    reply = json.loads(succeeded(run_treespec("run", story_bundle, "Hi", "--json", *flags)))
    assert reply["token_ids"] == storyteller.generate("Hi", **options).token_ids


@pytest.mark.parametrize(
    ("encoding", "way"), [("utf-8-sig", "file"), ("utf-16", "file"), ("utf-16", "pipe"), ("utf-8", "pipe")]
)
@pytest.mark.parametrize("raw", [False, True])
def test_prompt_files_read_like_clean_ones(story_bundle, storyteller, tmp_path, encoding, way, raw):
    saved = "\r\n \r\n  Tell me\r\nabout 日本\r\n\r\n".encode(encoding)
    (tmp_path / "prompt.txt").write_bytes(saved)
    source = ["--file", tmp_path / "prompt.txt"] if way == "file" else []
    result = run_treespec("run", story_bundle, *source, "--json", *["--raw"] * raw, "--max-tokens", 9, stdin=saved)
    text = "\n \n  Tell me\nabout 日本\n\n" if raw else "  Tell me\nabout 日本"
    reply, clean = json.loads(succeeded(result)), storyteller.generate(text, raw=raw, max_tokens=9)
    assert (reply["prompt_tokens"], reply["token_ids"]) == (clean.prompt_tokens, clean.token_ids)


def test_a_file_follows_the_prompt(story_bundle, storyteller, tmp_path):
    (tmp_path / "text.txt").write_text("A text.\n")
    result = run_treespec("run", story_bundle, "Shorten:", "--file", tmp_path / "text.txt", "--json", "--max-tokens", 1)
    assert json.loads(succeeded(result))["prompt_tokens"] == len(storyteller.tokenize("Shorten:\n\nA text."))


def test_output_is_utf8_whatever_the_locale(story_bundle, storyteller):
    options = {"temperature": 100, "seed": 1, "max_tokens": 60}
    expected = terminal.printable(storyteller.generate("Hi", **options).text)
    assert not expected.isascii()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert (
        succeeded(run_treespec("run", story_bundle, "Hi", *flags, env={"PYTHONIOENCODING": "ascii"})) == expected + "\n"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "Hi", "--top-p", 2], ["top-p", "from 0 to 1"]),
        (["run", "Hi", "--budget", 128], ["budget", "127"]),
        (["run", "Hi", "--tree", "ddtree"], ["neural drafter"]),
        (["run", "Hi", "--context", 9999], ["context", "512"]),
        (["run", "Hi " * 99, "--context", 64], ["context of 64", "Shorten"]),
        (["run", "--file", "absent.txt"], ["absent.txt"]),
        (["run"], ["empty"]),
        (["run", ""], ["empty"]),
        (["chat", "--threads", 0], ["threads"]),
        (["bench", "--tree", "auto:x"], ["budget"]),
        (["bench", "--context", 40], ["Line 1 of", "context of 40"]),
    ],
)
def test_a_mistake_gets_one_message(story_bundle, arguments, words):
    assert_one_error(run_treespec(arguments[0], story_bundle, *arguments[1:]), *words)


@posix_only
@pytest.mark.parametrize(("descriptor", "arguments"), [(0, ["chat"]), (1, ["run", "Hi"]), (2, ["run", "Hi"])])
def test_closed_standard_streams_do_no_harm(story_bundle, descriptor, arguments):
    succeeded(run_treespec(arguments[0], story_bundle, *arguments[1:], preexec_fn=lambda: os.close(descriptor)))


def test_control_characters_are_never_written(capsys):
    hostile = "a\x1b]0;title\x07\x9b2J\r\u202eb\u2066\tc\n[red]"
    terminal.write(hostile)
    terminal.say(hostile)
    assert capsys.readouterr() == ("a]0;title2Jb\tc\n[red]", "a]0;title2Jb\tc\n[red]\n")


@pytest.mark.parametrize(
    "statement",
    [
        "raise click.UsageError(text)",
        "raise ValueError(text)",
        "logging.getLogger('treespec').error('%s', text)",
        "logging.getLogger('a.library').error('Failed', exc_info=ValueError(text))",
        "logging.basicConfig(); logging.getLogger('a.library').error('%s', text)",
    ],
)
def test_errors_and_logs_quote_text_without_its_control_characters(statement):
    program = f"""
import click, logging
from treespec.cli.terminal import run_program
text = "a" + chr(27) + "]0;" + chr(0x202E) + "b"
@click.command()
def command():
    {statement}
run_program(command)
"""
    assert b"a]0;b" in subprocess.run([sys.executable, "-c", program], capture_output=True, check=False).stderr


@posix_only
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_a_run_can_be_ended_from_outside(tmp_path, ending):
    checkpoint = make_checkpoint(tmp_path / "model", max_position_embeddings=100_000, eos_token_id=None)
    (checkpoint / "tokenizer_config.json").unlink()  # now no token ends a reply
    bundle, _ = pipeline.export(checkpoint, tmp_path / "bundle", context=100_000, warm_prompts=0)
    command = [sys.executable, "-m", "treespec", "run", bundle.folder, "Hi", "--raw", "--backend", "cpu", *ENDLESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert run.stdout.read(1)
        if ending == "interrupt":
            run.send_signal(signal.SIGINT)
        else:
            run.stdout.close()
        assert (run.wait(60), run.stderr.read()) == (130 if ending == "interrupt" else 1, b"")


def test_profile_measures_saves_and_plots(story_bundle, empty_home, tmp_path):
    output = succeeded(run_treespec("profile", story_bundle, "-o", tmp_path / "mine.json"))
    (saved,) = (empty_home / "profiles").iterdir()
    profile = Profile.read(saved)
    assert profile == Profile.read(tmp_path / "mine.json")
    assert (profile.origin, profile.rows[-1], profile.contexts) == ("measured", 128, [0, 256, 384])
    assert re.search(rf"\n +128 +{profile.milliseconds[0][-1]:.2f}", output)
    assert sum(line.partition("|")[2].count("o") for line in output.splitlines()) == len(profile.rows)


def test_bench_compares_plain_decoding_the_best_chain_and_trees(story_bundle, stories, tmp_path):
    lines = [
        json.dumps({"group": group, "prompt": story["prompt"]}) for group, story in zip("aab", stories, strict=False)
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    table = succeeded(run_treespec("bench", story_bundle, "--prompts", tmp_path / "prompts.jsonl")).splitlines()
    assert re.fullmatch(r"group +off +chain\S* +goose +auto", table[0])
    assert [line.split()[0] for line in table[1:4]] == ["a", "b", "all"]
    assert table[4].split()[2:] == ["3/3"] * 4

    arguments = ["--prompts", tmp_path / "prompts.jsonl", "--json", "--tree", "auto:7", "--tree", "auto", "--budget", 7]
    figures = json.loads(succeeded(run_treespec("bench", story_bundle, *arguments)))["groups"]["all"]
    # Neither may have learned from the other's reply to the same prompt.
    assert figures["auto:7"]["tokens_per_round"] == figures["auto"]["tokens_per_round"] > 1.2


def test_bench_compares_all_rules_of_a_drafter_and_draws_speed_against_budget(drafted_story, data):
    arguments = ["bench", drafted_story("domino").folder, "--prompts", data / "storyteller.jsonl", "--max-tokens", 12]
    table = succeeded(run_treespec(*arguments)).splitlines()
    assert table[0].split() == ["group", "off", "chain", "ddtree", "bastion", "dominotree", "dartree", "goose", "auto"]
    assert table[2].split()[2:] == ["6/6"] * 8
    sweep = succeeded(run_treespec(*arguments, "--tree", "chain", "--tree", "auto", "--budgets", "7, 1"))
    assert re.match(r"budget +off +chain +auto\n1 .* 1\.\d\d\n7 .* [3-9]\.\d\d\n", sweep)
    assert re.search(r"\|.*o.*speed \+-+\n +budget +1 +7 *\nRules: o auto  x chain", sweep, re.S)
    assert_one_error(run_treespec(*arguments, "--budgets", "3,many"), "budget", "many")


def test_bench_takes_turns_and_averages_geometrically():
    prompts, order = [BenchPrompt("g", text, 1) for text in "abc"], []
    runs = {
        "off": {"a": Timing([1] * 11, 10, 1.0), "b": Timing([1] * 5, 4, 0.1), "c": Timing([1], 0, 0.0)},
        "tree": {"a": Timing([1] * 11, 2, 0.25), "b": Timing([2] * 5, 2, 0.1), "c": Timing([1], 0, 0.0)},
    }
    contenders = {name: lambda text, name=name: order.append(name + text) or runs[name][text] for name in runs}
    figures = summarise(prompts, take_turns(contenders, prompts, no_progress))["all"]["tree"]
    assert order == ["offa", "treea", "treeb", "offb", "offc", "treec"]
    assert (figures.tokens_per_second, figures.speedup) == pytest.approx((40, 2))
    assert (figures.tokens_per_round, figures.same_text, figures.prompts) == (3.5, 1, 2)


def test_export_verifies_against_transformers(data, tmp_path):
    result = run_export(
        data / "storyteller", "-o", tmp_path / "out", "--precision", "fp32", "--verify", "--context", 99
    )
    divergence, agreement = re.search(r"KL divergence (\S+), top-token agreement (\S+)%", succeeded(result)).groups()
    assert abs(float(divergence)) < 1e-8
    assert float(agreement) == 100
    assert Bundle.open(tmp_path / "out").manifest.default_context == 99


def test_verification_tells_the_precisions_apart(data, tmp_path):
    int8, int4 = (
        pipeline.export(data / "storyteller", tmp_path / name, precision=name, verify=True)[1]
        for name in ("int8", "int4")
    )
    assert 0 < int8.divergence < int4.divergence / 10
    assert int8.same_top_token > int4.same_top_token


def test_a_bundle_that_fails_verification_is_not_written(data, tmp_path, monkeypatch):
    misread = replace(model_files.read_architecture(data / "storyteller"), norm_epsilon=0.01)
    monkeypatch.setattr(model_files, "read_architecture", lambda *arguments: misread)
    with pytest.raises(TreespecError, match="too far off"):
        pipeline.export(data / "storyteller", tmp_path / "out", precision="fp32", verify=True)
    assert list(tmp_path.iterdir()) == []
