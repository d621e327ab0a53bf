"""A pipeline that loses its stages does less work, and is slower. The gate must see that."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from pallas_bench import compare
from support import spec

TILE = 64
SWIZZLED = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))


def matmul(a, b, stages):
    """Gives each block one tile of the output, and `stages` loads in flight."""
    (m, k), n = a.shape, b.shape[1]

    def body(a_gmem, b_gmem, out_gmem, out_smem):
        row, column = jax.lax.axis_index("row"), jax.lax.axis_index("column")

        def main_loop(total):
            def step(_, a_smem, b_smem):
                plgpu.wgmma(total, a_smem, b_smem)
                plgpu.wgmma_wait(0)

            tiles = [
                plgpu.BlockSpec((TILE, TILE), index, transforms=SWIZZLED)
                for index in (lambda i: (row, i), lambda i: (i, column))
            ]
            pipeline = {"grid": (k // TILE,), "in_specs": tiles, "max_concurrent_steps": stages}
            plgpu.emit_pipeline(step, **pipeline)(a_gmem, b_gmem)
            out_smem[...] = total[...].astype(a.dtype)

        pl.run_scoped(main_loop, plgpu.ACC((TILE, TILE), jnp.float32))
        plgpu.commit_smem()
        place = pl.ds(row * TILE, TILE), pl.ds(column * TILE, TILE)
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[place])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        body,
        out_type=spec((m, n), a.dtype),
        scratch_types=[plgpu.SMEM((TILE, TILE), a.dtype, transforms=SWIZZLED)],
        grid=(m // TILE, n // TILE),
        grid_names=("row", "column"),
    )(a, b)


def saved(stages, path):
    """Inspects the kernel on one tile, so that no other block can hide its loads."""
    fn = functools.partial(matmul, stages=stages)
    rows = pb.bench(fn, spec((TILE, 2048)), spec((2048, TILE)), baseline=jnp.matmul, mode="inspect")
    assert rows.status == 0, repr(rows)
    stored = {"context": rows._outcome.run.context, "rows": [vars(row) for row in rows]}
    path.write_text(json.dumps({"format": 1} | stored))
    return rows


@pytest.mark.compiles
def test_one_stage_is_predicted_slower_than_four_and_only_that_change_fails(tmp_path, capsys):
    deep, shallow = tmp_path / "deep.json", tmp_path / "shallow.json"
    four, one = saved(4, deep)[0], (rows := saved(1, shallow))[0]
    assert one.prediction["time_ms"] > 1.5 * four.prediction["time_ms"]
    assert (one.counted_by, one.inferred) == ("simulator", ["flops", "precision"])
    assert one.program_hash != four.program_hash
    assert one.prediction["limit"] == "load latency" and "load latency" in repr(rows)

    assert compare.main([str(deep), str(shallow)]) == 3
    said = capsys.readouterr().out
    assert "1 predicted slower" in said and "load latency" in said
    assert compare.main([str(shallow), str(deep)]) == 0
    assert "1 predicted faster" in capsys.readouterr().out
