"""The one place where tests reach behind the public `Model`."""

import threading
from functools import partial
from queue import SimpleQueue

from treespec.api.stream import Stream
from treespec.engine.job import Job
from treespec.utils.progress import no_progress


def engine_of(model):
    return model._engine


def loaded_of(model):
    return engine_of(model).loaded


def last_cache_of(model):
    """The KV cache of the request that started last."""
    return loaded_of(model).decoder.caches.caches[-1]


def generate_observed(model, prompt, **options):
    """Return a reply and its steps, of which the first is the prefill's."""
    engine, steps = engine_of(model), []
    request = engine.prepare(prompt, engine.resolve_options(options))
    events = list(Stream(engine, request, observer=lambda step, seconds: steps.append(step)))
    return events[-1].reply, steps


def run_at_once(model, requests, deliver=lambda index, outcome: None):
    """Submit (prompt, options) pairs before the scheduler can run any. Return each one's reply or error."""
    engine, ended, all_sent = engine_of(model), SimpleQueue(), threading.Event()

    def receive(index, outcome):
        deliver(index, outcome)
        if isinstance(outcome, BaseException) or outcome.reply:
            ended.put((index, getattr(outcome, "reply", outcome)))

    prepared = [engine.prepare(prompt, engine.resolve_options(options)) for prompt, options in requests]
    engine.scheduler._send(all_sent.wait)
    for index, request in enumerate(prepared):
        engine.scheduler.submit(Job(request, partial(receive, index), no_progress))
    all_sent.set()
    results = dict(ended.get(timeout=60) for _ in requests)
    return [results[index] for index in range(len(requests))]
