"""The synchronisation in Hopper's main loop: its waits for `wgmma`, and its fences."""

import functools

import jax
import pytest
from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_bench.codegen.wgmma_registers import overwrites
from pallas_kernels.matmul.wgmma import Mainloop
from support import compile_clean, interpret, interprets_register_operands, normal, spec


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("packed", "tile"), [(False, (128, 256, 64)), (True, (256, 128, 64)), (True, (64, 128, 128))]
)
def test_conversion_overlaps_wgmma_without_touching_its_registers(packed, tile):
    config = pk.MatmulConfig(tile_m=tile[0], tile_n=tile[1], tile_k=tile[2], pingpong=False)
    b = spec((4096, 4096), "int8")
    b = jax.eval_shape(pk.quantize, b) if packed else b
    program = compile_clean(functools.partial(pk.matmul, config=config), spec((4096, 4096)), b)
    loop = program.kernels[0].main_loop()
    assert {i.operands for i in loop if "DEPBAR" in i.opcode} == {"gsb0, 0x1"}
    two_trips = [i for i in loop if not i.opcode.startswith("BRA")] * 2
    assert not overwrites(two_trips, labels={})
    assert overwrites([i for i in two_trips if "DEPBAR" not in i.opcode], labels={})


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", pytest.param("int8", marks=interprets_register_operands)],
    ids=["epilogue", "release"],
)
def test_a_missing_fence_is_reported_as_a_race(monkeypatch, dtype):
    if dtype == "int8":
        monkeypatch.setattr(
            Mainloop, "release", lambda loop, slot: loop.block.scratch.pipeline.free(slot)
        )
    else:
        monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    config = pk.MatmulConfig(stages=2, tile_k=64, split_k=1)
    jax.clear_caches()
    try:
        with pytest.raises(Exception, match="RACE DETECTED"):
            interpret(
                functools.partial(pk.matmul, config=config),
                normal(0, (8, 256)),
                normal(1, (256, 128), dtype),
            )
    finally:
        jax.clear_caches()
        # After a failure, the interpreter's state and the effects that it left are unusable.
        gpu_callbacks.reset_gpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()
