"""Llama, Mistral, Qwen2 and Qwen3: decoding and prefill."""

from collections.abc import Iterator

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites.language import models
from pallas_bench.suites.language.decode import decode_case
from pallas_bench.suites.language.prefill import prefill_case
from pallas_models.lm import llama


def cases(options: Options) -> Iterator[Case]:
    weights = models.find(llama.FAMILY, options)
    yield decode_case(weights, options)
    yield prefill_case(weights, options)
