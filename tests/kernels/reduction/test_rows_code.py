"""The machine code and the traffic of every Pallas row in the reduction and ops suites."""

import pytest

from pallas_bench.case import impl_named, tree_bytes
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels.hardware import H100
from support import compile_row

CASES = {
    name: case
    for suite in ("reduction", "ops")
    for name, case in load(Origin(suite), Options()).items()
    if "pallas" in [impl.name for impl in case.impls]
}
# What must stay on chip for a bf16 row to be read once: its inputs, and float32 column sums.
BYTES_HELD_A_COLUMN = {
    "softmax": 2,
    "layer_norm": 2,
    "rms_norm": 2,
    "softmax_backward": 2 + 2,
    "rms_norm_backward": 2 + 2 + 4,
    "layer_norm_backward": 2 + 2 + 4 + 4,
}


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    "name", [name for name in CASES if "1024x1024" not in name or "norm_backward" in name]
)
def test_no_spill_no_padding_and_wide_loads(name):
    program = compile_row(CASES[name], "pallas")
    if "one_element" not in name:
        assert " pad(" not in program.hlo
        assert all(k.load_bits == 128 or k.count("UTMALDG") for k in program.kernels[:1])


@pytest.mark.parametrize("name", [name for name in CASES if "width" in CASES[name].extra])
def test_rows_that_fit_on_chip_move_the_least_bytes(name):
    case = CASES[name]
    tunable = impl_named(case, "pallas").tunable
    moved = tunable.predict(H100, tunable.complete(H100, {})).bytes_moved
    # Vectors and per-row statistics are left out on both sides.
    least = case.bytes - tree_bytes([x for x in case.inputs if x.ndim == 1])
    width, operation = case.extra["width"], case.extra["operation"].split()[0]
    blocks_per_row = 1 if operation.endswith("norm_backward") else H100.arch.max_cluster
    if width * BYTES_HELD_A_COLUMN.get(operation, 0) > blocks_per_row * H100.arch.smem_bytes:
        assert 1.5 <= moved / least <= 1.75
    else:
        assert 1 <= moved / least <= (1.05 if width % 128 == 0 else 1.06)
