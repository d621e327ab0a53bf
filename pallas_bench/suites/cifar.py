"""CIFAR-10: training steps, a whole run to its test accuracy, and the network's convolutions."""

import dataclasses
from collections.abc import Iterator

from pallas_bench.case import Case
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.suites.common import cifar_cases
from pallas_bench.suites.common.conv_case import conv_case
from pallas_kernels.conv.problem import OPERANDS, Problem
from pallas_models import cifar, cifar_data

BATCH, STEPS = 512, 10


def cases(options: Options) -> Iterator[Case]:
    # No case's name depends on the data, so listing them downloads nothing.
    data = (
        cifar_data.load(options.data) if options.data and not options.benchmark_list_tests else None
    )
    on_cpu = options.device == "cpu" or not device.nvidia_present()
    hurried = on_cpu and options.mode != "inspect" and not options.impls
    for dtype in ("float32", cifar_cases.HALF):
        yield cifar_cases.steps_case(dtype, BATCH, options.steps or STEPS, data, hurried)
    if options.epochs:
        yield cifar_cases.accuracy_case(options.epochs, data, options.timeout)
    yield from _layer_cases(cifar.Config())


def _layer_cases(config: cifar.Config) -> Iterator[Case]:
    for layer in dict.fromkeys(config.layers):
        problem = Problem(
            batch=BATCH,
            height=layer.side,
            width=layer.side,
            in_channels=layer.in_channels,
            out_channels=layer.out_channels,
            size=3,
            dtype=cifar_cases.HALF,
        )
        for computes in OPERANDS:
            if computes != "input_grad" or layer != config.layers[0]:  # Its input is frozen.
                yield conv_case(dataclasses.replace(problem, computes=computes))
