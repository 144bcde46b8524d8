"""One KV cache for each backend, for the many tests that need no second one."""


def cache_of(backend):
    if not hasattr(backend, "tests_cache"):
        backend.tests_cache = backend.new_cache()
    return backend.tests_cache
