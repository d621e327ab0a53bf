"""int4, FP8 and int8 matmuls at the layers of real models, from decoding to prefill."""

import dataclasses
from collections.abc import Iterator

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites.quantized.case import problem_of, quantized_case, stand_in

# (layer, m, n, k), where m counts tokens.
LLAMA_3_8B = [
    ("llama3_8b_qkv", 1, 6144, 4096),
    ("llama3_8b_gate_up", 16, 28672, 4096),
    ("llama3_8b_down", 256, 4096, 14336),
    ("llama3_8b_qkv", 4096, 6144, 4096),
]
DEEPSEEK_V3 = [
    ("deepseek_v3_qkv_down", 1, 2112, 7168),
    ("deepseek_v3_q_up", 16, 24576, 1536),
    ("deepseek_v3_shared_down", 256, 7168, 2048),
    ("deepseek_v3_out", 4096, 7168, 16384),
]
LAYERS = dict.fromkeys(("bf16_i4", "bf16_i4_zeros", "bf16_f8", "f8_f8", "i8_i8"), LLAMA_3_8B)
LAYERS["f8_f8_blocks"] = DEEPSEEK_V3


def cases(options: Options) -> Iterator[Case]:
    for type_name, layers in LAYERS.items():
        for layer, *sizes in layers:
            problem = problem_of(type_name, *sizes)
            full, small = (
                quantized_case(f"{type_name}_{layer}_m={problem.m}", one, options)
                for one in (problem, stand_in(problem))
            )
            small = dataclasses.replace(small, title=f"{type_name} {small.shape}")
            title = f"{type_name} {full.shape}"
            yield dataclasses.replace(full, stand_in=small, on_cpu=small, title=title)
