"""A runtime in a process of its own, for models on which it may crash."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def _outputs(runtime, model, feed):
    return runtime(model)(feed)


def apart(runtime):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([runtime.__module__])

    def run(model, feed):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_outputs, runtime, model, feed).result()

    return functools.wraps(runtime)(lambda model: functools.partial(run, model))
