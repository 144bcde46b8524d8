"""The page of `run --trace`, as a parser reads it."""

import json
from collections import Counter
from html.parser import HTMLParser

from byte_text import byte_tokenizer
from commands import run_treespec, succeeded
from internals import engine_of, generate_observed
from scripted import peak, scripted_model
from treespec.diagnostics.trace import Trace


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rounds, self.open = Counter(), [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.open, kind = tag, dict(attributes).get("class")
        if tag == "section":
            self.rounds.append([])
        elif tag == "b" and self.rounds:
            self.rounds[-1].append({"kind": kind, "sources": []})
        elif tag == "i" and self.rounds:
            self.rounds[-1][-1]["sources"].append(kind)

    def handle_data(self, text):
        if self.open == "code":
            self.rounds[-1][-1]["text"] = text


def test_it_shows_each_rounds_tree_its_sources_and_the_accepted_path(drafted_story, stories, tmp_path):
    arguments = [drafted_story("domino").folder, stories[0]["prompt"], "--budget", 12, "--max-tokens", 40, "--json"]
    reply = json.loads(succeeded(run_treespec("run", *arguments, "--trace", tmp_path / "trace.html")))
    rounds = Page((tmp_path / "trace.html").read_text("utf-8")).rounds
    assert [sum(node["kind"] != "sampled" for node in nodes) for nodes in rounds] == reply["tree_sizes"]
    written = [[node["text"] for node in nodes if node["kind"] in ("accepted", "sampled")] for nodes in rounds]
    assert list(map(len, written)) == reply["accepted"]
    assert (rounds[0][0]["text"] + "".join(map("".join, written))).replace("\N{OPEN BOX}", " ") == reply["text"]
    drafted = [node["sources"] for nodes in rounds for node in nodes if node["kind"] in ("accepted", "rejected")]
    assert all(drafted) and set().union(*drafted) == {"MATCH", "RECYCLED", "WARM", "NEURAL"}


def test_text_stays_text():
    tokenizer, hostile = byte_tokenizer(), "</code><script>alert('$reply')</script><img src=x>\u202e\x1b"
    tokenizer.add_tokens([hostile])
    model = scripted_model(lambda text: peak(258, 259), tokenizer=tokenizer)
    trace = Trace(engine_of(model))
    reply, steps = generate_observed(model, "Hi", max_tokens=6, budget=2)
    for step in steps:
        trace.record(step, 0.001)
    page = Page(trace.page(reply, hostile))
    assert not page.tags.keys() & {"script", "img"}
    assert page.rounds[0][0]["text"] == "</code><script>alert('$reply')</script><img\N{OPEN BOX}src=x>\\u202e\\x1b"
