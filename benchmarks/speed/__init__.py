"""One module a topic, each with ``cases(device)``, which yields :class:`benchmarks.timing.Case`."""
