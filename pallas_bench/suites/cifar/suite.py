"""CIFAR-10: training steps, a whole run to its test accuracy, and the network's convolutions."""

import itertools
from collections.abc import Iterator

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites import flag
from pallas_bench.suites.cifar.convolution import conv_case
from pallas_bench.suites.cifar.download import download
from pallas_bench.suites.cifar.training import HALF, accuracy_case, steps_case
from pallas_kernels.conv.problem import OPERANDS, Problem
from pallas_models.cifar import data as cifar_data
from pallas_models.cifar import network

BATCH, STEPS = 512, 10


def cases(options: Options) -> Iterator[Case]:
    # No case's name depends on the data, so listing them downloads nothing.
    source = None if options.benchmark_list_tests else flag(options, "data")
    data = cifar_data.load(download() if source == "download" else source) if source else None
    for dtype in ("float32", HALF):
        yield steps_case(dtype, BATCH, flag(options, "steps") or STEPS, data)
    if epochs := flag(options, "epochs"):
        yield accuracy_case(epochs, data, options.timeout)
    yield from map(conv_case, _passes(network.Config()))


def _passes(config: network.Config) -> Iterator[Problem]:
    """Yields the forward pass and both gradients of each distinct convolution in the network."""
    for layer, computes in itertools.product(dict.fromkeys(config.layers), OPERANDS):
        if computes != "input_grad" or layer != config.layers[0]:  # Nothing before it is trained.
            sizes = BATCH, layer.side, layer.side, layer.in_channels, layer.out_channels
            yield Problem(*sizes, size=3, dtype=HALF, computes=computes)
