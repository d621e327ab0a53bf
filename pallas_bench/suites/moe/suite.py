"""`ragged_dot` at the expert layers of real models, from decoding to prefill and training."""

import dataclasses
from collections.abc import Iterator

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites.moe.case import grouped_case
from pallas_bench.suites.quantized.case import problem_of
from pallas_kernels.matmul.grouped.problem import GroupedProblem

# Each layer's (experts, n, k), and its number of rows in decoding and in prefill. The rows are the
# tokens times the experts that each token picks. One card holds 16 of DeepSeek-V3's 256.
LAYERS = {
    "deepseek_v3_down": ((16, 7168, 2048), (64, 8192)),
    "mixtral_8x7b_down": ((8, 4096, 14336), (32, 4096)),
    "qwen3_30b_gate_up": ((128, 1536, 2048), (128, 16384)),
}
TRAINED = "deepseek_v3_down"  # This layer also gets FP8 weights, and both gradients.


def cases(options: Options) -> Iterator[Case]:
    for layer, ((groups, n, k), rows) in LAYERS.items():
        for type_name in ("bf16", "bf16_i4", *(["bf16_f8"] if layer == TRAINED else [])):
            for m in rows:
                matmul = problem_of(type_name, m, n, k)
                yield _case(type_name, layer, GroupedProblem(matmul, groups))
    (groups, n, k), (_, m) = LAYERS[TRAINED]
    by_transposes = dataclasses.replace(problem_of("bf16", m, k, n), transpose_b=True)
    yield _case("bf16_input_gradient", TRAINED, GroupedProblem(by_transposes, groups))
    forward = problem_of("bf16", m, n, k)
    yield _case("bf16_weight_gradient", TRAINED, GroupedProblem(forward, groups, True))


def _case(prefix: str, layer: str, problem: GroupedProblem) -> Case:
    full_size = problem.matmul
    k = 512 if problem.weight_gradient else 1152
    matmul = dataclasses.replace(full_size, m=min(full_size.m, 600), n=384, k=k)
    full, small = (
        grouped_case(f"{prefix}_{layer}_m={full_size.m}", sized)
        for sized in (problem, dataclasses.replace(problem, matmul=matmul, groups=4))
    )
    small = dataclasses.replace(small, title=f"{prefix} {small.shape}")
    return dataclasses.replace(full, stand_in=small, on_cpu=small, title=f"{prefix} {full.shape}")
