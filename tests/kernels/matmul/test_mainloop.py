"""The main loop's synchronisation, where the interpreter's synchronous `wgmma` proves nothing."""

import contextlib
import functools
import re

import jax
import pytest
from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_kernels.hopper.warp_specialized import Pipeline
from pallas_kernels.matmul.wgmma import Mainloop
from support import compile_clean, interpret, interprets_register_operands, normal, spec


def early_releases(monkeypatch, stages, steps, per_stage, unroll):
    """Replays `consume` against a `wgmma` that finishes only when it is waited for."""
    running, released, early = [], [], []

    class Barriers:
        at = range(stages)

    def wait(allowed):
        del running[: len(running) - allowed]

    def arrive(slot):
        released.append(slot)
        early.extend([slot] * (slot in running))

    def issue(slot):
        for _ in range(per_stage):
            running.append(int(slot))
            yield

    monkeypatch.setattr(plgpu, "barrier_wait", lambda _: None)
    monkeypatch.setattr(plgpu, "barrier_arrive", arrive)
    if plgpu.wgmma_wait.__module__.startswith("jax"):
        monkeypatch.setattr(plgpu, "wgmma_wait", wait)
    else:
        late = plgpu.wgmma_wait
        monkeypatch.setattr(
            plgpu, "wgmma_wait", lambda allowed: wait(min(late(allowed), len(running)))
        )
    ring = Pipeline([spec((stages,))], Barriers, Barriers, False, 2, stages)
    with jax.disable_jit():
        Mainloop(ring, steps, False, False).consume(
            jax.numpy.int32(1), issue, unroll, contextlib.nullcontext()
        )
    assert released == [(steps + step) % stages for step in range(steps)]
    return early


@pytest.mark.parametrize(
    "shape", [(1, 3, 1, 1), (2, 5, 1, 2), (3, 8, 2, 1), (4, 1, 1, 1), (5, 6, 1, 2), (4, 9, 4, 1)]
)
def test_no_slot_is_released_under_a_running_wgmma(monkeypatch, shape):
    assert early_releases(monkeypatch, *shape) == []


def test_the_replay_sees_a_wait_that_is_one_too_lax(monkeypatch):
    monkeypatch.setattr(plgpu, "wgmma_wait", lambda allowed: allowed + 1)
    assert early_releases(monkeypatch, 4, 6, 1, 1)


def overwritten_fragments(loop):
    """Registers that the loop writes while a `wgmma` that reads them may be running."""
    groups, hits = [set()], set()
    for instruction in loop * 2:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)]
        if instruction.opcode.startswith("HGMMA"):
            groups[-1] |= set(range(registers[1], registers[1] + 4))
            groups += [set()] * ("gsb0" in instruction.operands)
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands.split()[-1], 16) :]
        elif instruction.operands.startswith("R") and registers:
            width = 4 if instruction.opcode.startswith("LDSM") else 1
            hits |= set(range(registers[0], registers[0] + width)) & set().union(*groups)
    return hits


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
    assert not overwritten_fragments(loop)
    assert overwritten_fragments([i for i in loop if "DEPBAR" not in i.opcode])


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", pytest.param("int8", marks=interprets_register_operands)],
    ids=["epilogue", "release"],
)
def test_a_missing_fence_is_reported_as_a_race(monkeypatch, dtype):
    if dtype == "int8":
        monkeypatch.setattr(Mainloop, "_release", lambda loop, slot: loop.pipeline.free(slot))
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
