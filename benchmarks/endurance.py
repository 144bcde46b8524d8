"""Checks whether long use changes a model's replies, memory or speed. The exit status is 1 if a reply is wrong."""

import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any

import click
import psutil

import treespec

TOPICS = ["tides", "bread", "chess", "glaciers", "trains", "bees", "jazz", "volcanoes", "maps", "sleep", "glass"]
KINDS = ["whole"] * 3 + ["streamed"] * 3 + ["schema", "logprobs", "malformed", "dropped"]
SCHEMA = {"type": "object", "properties": {"fact": {"type": "string", "maxLength": 40}}, "required": ["fact"]}


def megabytes(process: psutil.Process) -> float:
    return float(process.memory_info().rss / 1e6)


def make_request(seed: int) -> tuple[str, dict[str, Any]]:
    """Return a random request: its kind, and the arguments for `generate`."""
    generator = random.Random(seed)
    kind, prompt = generator.choice(KINDS), f"Compare {generator.choice(TOPICS)} and {generator.choice(TOPICS)}."
    options = {"seed": seed, "temperature": generator.choice([0, 0.7, 1.2]), "max_tokens": generator.randint(1, 32)}
    return kind, {"prompt": prompt, **options, **({"schema": SCHEMA} if kind == "schema" else {})}


def send(address: str, seed: int) -> str | int | None:
    """Send a request. Return the reply's text, the HTTP status of a refusal, or None if the client hung up."""
    kind, body = make_request(seed)
    body |= {"messages": [{"role": "user", "content": body.pop("prompt")}], "logprobs": kind == "logprobs"}
    body["stream"] = kind == "streamed" or (kind == "dropped" and seed % 2 == 0)
    if kind == "schema":
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": body.pop("schema")}}
    text = json.dumps(body | {"max_tokens": 2000} if kind == "dropped" else body)
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/chat/completions", text[: seed % len(text)] if kind == "malformed" else text)
        if kind == "dropped" and not body["stream"]:
            time.sleep(0.1)
            return None
        if (response := connection.getresponse()).status != 200:
            return response.status
        if kind == "dropped":
            return None
        if not body["stream"]:
            return str(json.load(response)["choices"][0]["message"]["content"])
        chunks = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def measure_server(model: str, requests: int, clients: int = 20) -> int:
    """Send the server requests from many clients at once, and return how many answers differ from plain decoding."""
    command = [sys.executable, "-m", "treespec", "serve", model, "--backend", "cpu", "--port", "0"]
    answers, levels, batch = list[str | int | None](), [], requests // 5
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(clients) as pool:
        try:
            address = next(found[1] for line in server.stderr or () if (found := re.search(r"http://(\S+)/v1", line)))
            for start in range(0, requests, batch):
                answers += pool.map(partial(send, address), range(start, start + batch))
                levels.append(round(megabytes(psutil.Process(server.pid))))
        finally:
            server.terminate()
    wrong = 0
    with treespec.load(model, backend="cpu") as alone:
        for seed, answer in enumerate(answers):
            kind, arguments = make_request(seed)
            alone.reset()
            refusals = {"malformed": 400, "dropped": None}
            wrong += answer != (refusals[kind] if kind in refusals else alone.generate(**arguments, tree="off").answer)
    print(f"Server, {clients} clients: {dict(Counter(make_request(seed)[0] for seed in range(len(answers))))}")
    print(f"  {wrong} answers differ from plain decoding alone. MB after each fifth: {levels}")
    return wrong


def measure_reloads(model: str, cycles: int = 20) -> None:
    """Print the memory in use after each cycle of loading, generating and closing."""
    levels = []
    for _ in range(cycles):
        with treespec.load(model, backend="cpu") as loaded:
            loaded.generate("Why is the sky blue?", max_tokens=16)
            in_use = megabytes(psutil.Process())
        levels.append(round(megabytes(psutil.Process())))
    print(f"Load, generate, close: {in_use:.0f} MB in use. MB after each cycle: {levels}")


def measure_chat(model: str, turns: int) -> None:
    """Time the turns of a long chat. The last 20 are also timed in a new chat with the same history, to compare."""
    with treespec.load(model, backend="cpu") as loaded, treespec.load(model, backend="cpu") as fresh:
        chat, seconds, ratios = loaded.chat(max_tokens=16), [], []
        for turn in range(turns):
            text = f"Name fact {turn} about {TOPICS[turn % len(TOPICS)]}."
            if turn == turns - 20:
                (new_chat := fresh.chat(max_tokens=16)).messages[:] = chat.messages[:-2]
                new_chat.send(chat.messages[-2]["content"])
            started = time.perf_counter()
            reply = chat.send(text)
            seconds.append(time.perf_counter() - started)
            if turn >= turns - 20:
                started = time.perf_counter()
                new_chat.send(text)
                ratios.append(seconds[-1] / (time.perf_counter() - started))
    medians = [round(1000 * statistics.median(seconds[at : at + turns // 5])) for at in range(0, turns, turns // 5)]
    print(f"Chat of {turns} turns: median ms a turn in each fifth: {medians}")
    print(f"  The last prompt has {reply.prompt_tokens} tokens, of which {reply.cached_tokens} were cached.")
    print(f"  The last 20 turns take {statistics.median(ratios):.2f} times as long as in a new chat with that history.")


def measure_start_up() -> None:
    seconds = []
    for _ in range(15):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "treespec", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    print(f"treespec --help: {statistics.median(seconds):.3f} s")


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--requests", type=click.IntRange(5), default=500, show_default=True)
@click.option("--turns", type=click.IntRange(25), default=200, show_default=True)
def main(model: str, requests: int, turns: int) -> None:
    measure_start_up()
    measure_reloads(model)
    measure_chat(model, turns)
    sys.exit(bool(measure_server(model, requests)))


if __name__ == "__main__":
    main()
