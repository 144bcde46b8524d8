import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import quick_export


def output_of(script, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / script, *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def test_the_host_time_benchmark_replays_what_it_recorded(data):
    options = ["--domino", "--context=60", "--max-tokens=8", "--repeats=2", "--baseline", Path(__file__).parents[2]]
    output = output_of("host_time.py", data / "storyteller", *options)
    assert len(re.findall(r"this checkout, with staging +[\d.]+ ms a round", output)) == 3
    assert len(re.findall(r"baseline, with.* takes [\d.]+x", output)) == 6


def test_the_drafting_benchmark_counts_the_rounds_that_the_authors_do(drafted_story, data):
    output = output_of("drafting.py", "rules", drafted_story("dflash").folder, "--prompts", data / "storyteller.jsonl")
    assert "chain 4.66, ddtree 5.62" in output


def test_the_diffusion_benchmark_gets_the_same_ids_without_a_cache(sorter_bundle, data):
    options = ["--prompts", data / "sorters/questions.jsonl", "--block-length=8", "--max-tokens=24"]
    assert "same ids for 50 of 50" in output_of("diffusion.py", "cache", sorter_bundle, *options)


def test_a_crowd_with_bad_and_dropped_requests_gets_what_each_would_alone(story_bundle):
    output = output_of("crowd.py", story_bundle, "--requests=150", "--cache-ram=4")
    assert re.search(
        r"'dropped': \d+.*'/api/generate'.*\n0 answers differ.*\nKV caches took at most [234] of 4", output
    )


def test_the_endurance_benchmark_finds_a_long_chat_cached(story_bundle):
    assert re.search(r"has \d+ tokens, of which [1-9]\d+ were", output_of("endurance.py", story_bundle, "--turns=25"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["cached", "--max-tokens=8", "--turns=2"], r"were cached: 9\d\.\d%"),
        (["throughput", "--max-tokens=8"], r"one after another: [\d.]+ tokens/s. At once, treespec has [\d.]+ times"),
        (["alone", "--max-tokens=8", "--baseline", Path(__file__).parents[2]], r"[\d.]+ times .* each further token"),
    ],
)
def test_the_benchmark_of_several_clients_gives_its_figures(story_bundle, data, arguments, expected):
    prompts = ["--prompts", data / "storyteller.jsonl"]
    assert re.search(expected, output_of("many_clients.py", *arguments, story_bundle, *prompts))


def test_the_first_reply_benchmark_times_both_contenders(data):
    output = output_of("first_reply.py", data / "storyteller", "--repeats=1")
    assert re.search(r"bare conversion +[\d.]+ s.*\nfirst reply +[\d.]+ s.*\n.* [\d.]+ times", output)


def test_the_traffic_benchmark_counts_a_small_model(host_libraries):
    settings = ["--small", "--context=300", "--multiprocessors=2"]
    output = output_of("gpu_traffic.py", "one-row", *settings)
    assert "10 launches in a layer" in output
    assert 1 < float(re.search(r"video memory [\d,]+ \(([\d.]+)x\)", output)[1]) < 1.05
    assert re.search(
        r"\n +8 +300 +2( +[\d,]+ +\+[\d.]+%){3}\n", output_of("gpu_traffic.py", "attention", "--rows=8", *settings)
    )
    assert re.search(r"\n +8 +11 +49 .*%\n", output_of("gpu_traffic.py", "recurrent", "--rows=8", "--small"))
    table = re.findall(r"\nINT4\w* +1 +([\d,]+) +([\d.]+)x", output_of("gpu_traffic.py", "formats", "--small"))
    assert len({size for size, _ in table}) == 3 and all(1 <= float(read) < 1.02 for _, read in table)
    assert output_of("gpu_traffic.py", "experts", "--rows=3", "--small").count(" 1.0000x") == 4


def test_the_draft_passes_benchmark_gives_a_share_for_each_size(story_bundle):
    output = output_of("draft_passes.py", story_bundle, story_bundle, "--repeats=1", "--context=20")
    assert len(re.findall(r"a share of [\d.]+", output)) == 3


def test_the_busy_neighbour_benchmark_gets_one_text_from_all_threads(story_bundle, data):
    output = output_of("busy_neighbour.py", story_bundle, "--prompts", data / "storyteller.jsonl", "--max-tokens=4")
    assert re.search(r"--threads 1 .* same text for (\d+) of \1\n(.*\n)*The default is [\d.]+ times", output)


def test_the_warm_table_benchmark_gets_one_text_from_all_four_contenders(data, tmp_path):
    folder = quick_export(shutil.copytree(data / "storyteller", tmp_path / "model"), "fp32").folder
    options = ["--drafter", folder, "--prompts", data / "storyteller.jsonl", "--max-tokens=8"]
    rows = re.findall(r"([\d.]+) a round, same text for (\d+) of \2\n", output_of("warm_table.py", folder, *options))
    assert len(rows) == 4


@pytest.mark.large
def test_the_hybrid_benchmark_gives_the_recurrent_layers_share_and_the_log_of_a_tree():
    output = output_of("hybrid_models.py", "passes", "--shape=2B", "--layers=4", "--rows=64", "--repeats=1")
    assert re.search(r"\| 64 \|.* \d\.\d% \| 8 \|", output)  # 64 tokens of 3 * 10,256 + 2,048 floats


@pytest.mark.large
def test_a_gguf_import_keeps_the_tokenizer_and_is_about_as_faithful_as_llama_cpp(tmp_path):
    work = ["--work", os.environ.get("TREESPEC_PEERS") or tmp_path]
    output = output_of("gguf_import.py", "HuggingFaceTB/SmolLM2-135M-Instruct", *work, "--gguf=Q4_0", "--repeats=1")
    assert re.search(r"--drafter none: [\d.]+ s.*\nPeak memory.*\nBundle.*\n.* for ([\d,]+) of \1 texts", output)
    own, llama = map(float, re.findall(r"KL of .* tokens: ([\d.]+),", output))
    assert own <= llama + 0.01 and llama < 0.01
