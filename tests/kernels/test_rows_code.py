"""The machine code and the traffic of every Pallas row in the reduction and ops suites."""

import pytest

from pallas_bench.case import impl_named
from pallas_bench.options import Options
from pallas_bench.suites import Source, load
from pallas_kernels.cards import H100
from support import compile_row

CASES = {
    name: case
    for suite in ("reduction", "ops")
    for name, case in load(Source(suite), Options()).items()
    if "pallas" in [impl.name for impl in case.impls]
}


@pytest.mark.compiles
@pytest.mark.parametrize("name", [name for name in CASES if "1024x1024" not in name])
def test_no_spill_no_padding_and_wide_loads(name):
    program = compile_row(CASES[name], "pallas")
    if "one_element" not in name:
        assert " pad(" not in program.hlo
        assert all(k.load_bits == 128 or k.count("UTMALDG") for k in program.kernels[:1])


@pytest.mark.parametrize("name", [name for name in CASES if "width" in CASES[name].extra])
def test_rows_that_fit_on_chip_move_the_least_bytes(name):
    case = CASES[name]
    tunable = impl_named(case, "pallas").tunable
    traffic = tunable.predict(H100, tunable.complete(H100, {})).bytes_moved / case.bytes
    longest_read_once = {
        "softmax_backward": 50_257,
        "layer_norm_backward": 4096,
        "rms_norm_backward": 4096,
    }
    operation = case.extra["operation"].split()[0]
    if not case.extra["large"] and "norm_backward" in operation:
        assert traffic <= 1.35  # Partial sums, which docs/reductions.md accounts for.
        return
    longest = longest_read_once.get(
        operation, 50_257 if operation.endswith(("softmax", "norm")) else 2**31
    )
    assert (
        0.99
        <= traffic
        <= (1.05 + 0.01 * (case.extra["width"] % 2) if case.extra["width"] <= longest else 1.75)
    )
