"""The one place where tests reach behind the public `Model`."""

from treespec.api.stream import Stream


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
