"""OpenVINO in a process of its own: on some models with empty tensors, it corrupts its heap."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests import runtimes


def _outputs(model, feed):
    return runtimes.openvino(model)(feed)


def openvino_apart(model):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])

    def run(feed):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_outputs, model, feed).result()

    return run
