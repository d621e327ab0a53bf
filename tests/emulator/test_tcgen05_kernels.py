"""Block-scaled and sparse MMAs as Mosaic GPU compiles them, and Triton's on Blackwell.

The ISA draws the layouts of scales and metadata only in figures. Here they come from JAX.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import triton as pltriton

import pallas_bench as pb
from support import assert_close, normal, spec, wide

pytestmark = [pytest.mark.compiles, pytest.mark.slow]
LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
E8M0, E4M3, FP4 = "float8_e8m0fnu", "float8_e4m3fn", "float4_e2m1fn"
weekly = pytest.mark.weekly


def swizzled(dtype):
    return plgpu.TilingTransform(
        (8, 1024 // jax.dtypes.itemsize_bits(dtype))
    ), plgpu.SwizzleTransform(128)


def scale_tiles(scales):
    """Arranges (rows, k) scales in tiles of 128 rows by 4, each as 32 lanes of 16 bytes."""
    padded = np.pad(scales, ((0, -len(scales) % 128), (0, 0)), "edge")
    tiles = padded.reshape(-1, 4, 32, scales.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4)
    return tiles.reshape(*tiles.shape[:3], 16)


@dataclasses.dataclass(frozen=True)
class Matmul:
    """One `plgpu.tcgen05_mma` of A by B's transpose. `rows` is each block's share of A."""

    dtype: str
    scale_type: str = ""
    scale_block: int = 32
    sparse: bool = False
    blocks: int = 1
    rows: int = 128
    n: int = 256
    k: int = 256
    card: str = "b200"

    @property
    def halved(self):
        return self.blocks == 2 and self.rows == 64

    def operands(self):
        """Returns each block's arrays, by name, and the product that they stand for."""
        rng, m = np.random.default_rng(0), self.blocks * self.rows
        a = normal(0, (m, self.k // 2 if self.sparse else self.k), self.dtype)
        b = normal(1, (self.n, self.k), self.dtype)
        arrays = {"a": np.split(a, self.blocks), "b": np.split(b, self.blocks)}
        a, b = wide(a), wide(b)
        if self.sparse:
            width = 2 if self.dtype == FP4 else 1  # 4-bit values are kept or dropped in pairs.
            groups = self.k // 4 // width
            kept = np.sort(rng.random((m, groups, 4)).argsort()[..., :2])
            stored, a = a, np.zeros((m, groups, 4, width))
            a[np.arange(m)[:, None, None], np.arange(groups)[:, None], kept] = stored.reshape(
                m, groups, 2, width
            )
            a = a.reshape(m, self.k)
            like = "int8" if self.dtype == FP4 else self.dtype
            metadata = plgpu.format_tcgen05_sparse_metadata(kept.astype(jnp.uint2), like)
            arrays["metadata"] = np.split(metadata, self.blocks)
        if self.scale_type:
            a_scales, b_scales = (
                (2 ** rng.uniform(-3, 3, (rows, self.k // self.scale_block))).astype(
                    self.scale_type
                )
                for rows in (m, self.n)
            )
            a = a * wide(a_scales).repeat(self.scale_block, axis=1)
            b = b * wide(b_scales).repeat(self.scale_block, axis=1)
            arrays["a_scales"] = [*map(scale_tiles, np.split(a_scales, self.blocks))]
            halves = np.split(b_scales, 2 if self.halved else 1)
            arrays["b_scales"] = [np.concatenate([*map(scale_tiles, halves)], axis=2)] * self.blocks
        return {name: np.stack(parts) for name, parts in arrays.items()}, a @ b.T

    def __call__(self, arrays):
        pair, layouts = self.blocks == 2, plgpu.TMEMLayout
        axis, result = "x" if pair else None, "int32" if self.dtype == "int8" else "float32"

        def body(*refs):
            *inputs, out_ref, smem, tmem, loaded, done, both = refs
            rank = lax.axis_index("x")
            for name, ref in zip(arrays, inputs, strict=True):
                plgpu.copy_gmem_to_smem(ref.at[rank], smem[name], loaded)
            plgpu.barrier_wait(loaded)
            if pair:
                plgpu.barrier_arrive(both)
                plgpu.barrier_wait(both)
            for name in sorted({*smem} & {*tmem}):
                copy = plgpu.async_copy_scales_to_tmem
                if name == "metadata":
                    copy = plgpu.async_copy_sparse_metadata_to_tmem
                copy(smem[name], tmem[name], collective_axis=axis)
            plgpu.tcgen05_mma(
                tmem["sums"],
                smem["a"],
                smem["b"].transpose((1, 0)),
                done,
                a_scale=tmem.get("a_scales"),
                b_scale=tmem.get("b_scales"),
                a_sparse_metadata=tmem.get("metadata"),
                accumulate=False,
                collective_axis=axis,
            )
            plgpu.barrier_wait(done)
            out_ref[pl.ds(rank * self.rows, self.rows)] = plgpu.async_load_tmem(tmem["sums"])

        def in_tmem(rows, columns, dtype, layout):
            return plgpu.TMEM((rows, columns), dtype, layout=layout, collective=pair)

        smem = {
            name: plgpu.SMEM(x.shape[1:], x.dtype, transforms=swizzled(x.dtype) * (x.ndim == 3))
            for name, x in arrays.items()
        }
        tmem = {"sums": plgpu.TMEM((self.rows, self.n), result, collective=pair)}
        if self.sparse:
            columns = 64 * arrays["metadata"].shape[2]
            tmem["metadata"] = in_tmem(128, columns, "uint2", layouts.SPARSE_METADATA_LAYOUT)
        if self.scale_type:
            scales = self.k // self.scale_block, self.scale_type
            tmem["a_scales"] = in_tmem(128, *scales, layouts.SCALES_LAYOUT)
            if self.halved:
                tmem["b_scales"] = in_tmem(256, *scales, layouts.SCALES_M64_COLLECTIVE_LAYOUT)
            else:
                tmem["b_scales"] = in_tmem(self.n + -self.n % 128, *scales, layouts.SCALES_LAYOUT)
        barriers = [
            plgpu.Barrier(num_arrivals=len(arrays)),
            plgpu.Barrier(orders_tensor_core=True),
            plgpu.ClusterBarrier(collective_axes=("x",)) if pair else None,
        ]
        return plgpu.kernel(
            body,
            out_type=spec((self.blocks * self.rows, self.n), result),
            scratch_types=[smem, tmem, *barriers],
            cluster=(self.blocks,),
            cluster_names=("x",),
            compiler_params=LANE,
        )(*arrays.values())


@pytest.mark.parametrize(
    "matmul",
    [
        Matmul("float8_e5m2", E8M0, blocks=2, rows=64, n=192),
        Matmul(FP4, E4M3, 16, blocks=2),
        Matmul(FP4, E8M0, k=512, card="b300"),
        Matmul("bfloat16", sparse=True, n=64),
        Matmul(FP4, E8M0, 64, sparse=True, n=64, k=512),
        pytest.param(Matmul(E4M3, E8M0, n=40), marks=weekly),
        pytest.param(Matmul(FP4, E8M0), marks=weekly),
        pytest.param(Matmul(FP4, E8M0, 16, n=128), marks=weekly),
        pytest.param(Matmul(FP4, E4M3, 16, n=128, k=512, card="b300"), marks=weekly),
        pytest.param(Matmul("int8", sparse=True, blocks=2), marks=weekly),
        pytest.param(Matmul(E4M3, E8M0, 64, sparse=True, blocks=2), marks=weekly),
        pytest.param(Matmul(FP4, E4M3, 32, sparse=True, n=128, k=512), marks=weekly),
    ],
    ids=lambda matmul: "-".join(map(str, dataclasses.astuple(matmul))),
)
def test_a_scaled_or_sparse_mma(matmul):
    arrays, want = matmul.operands()
    with pb.emulate(matmul.card):
        got = jax.jit(lambda arrays: matmul(arrays))(arrays)
    assert_close(got, want, 1e-6)


@pytest.mark.filterwarnings("ignore:fence:RuntimeWarning")  # Triton omits the fence after a wait.
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        (64, "bfloat16"),
        pytest.param(64, "float32", marks=weekly),
        pytest.param(128, "float16", marks=weekly),
    ],
)
def test_tritons_chain_of_two_matmuls(rows, dtype):
    def body(a_ref, b_ref, c_ref, out_ref):
        first = jnp.dot(a_ref[...], b_ref[...], preferred_element_type="float32")
        out_ref[...] = jnp.dot(first.astype(dtype), c_ref[...], preferred_element_type="float32")

    rng = np.random.default_rng(0)  # Such small integers keep every sum exact.
    a, b, c = (rng.integers(-2, 3, (size, 64)).astype(dtype) for size in (rows, 64, 64))
    out = spec((rows, 64), "float32")
    with pb.emulate("b200", warn=["fence"]):
        got = pl.pallas_call(body, out, compiler_params=pltriton.CompilerParams())(a, b, c)
    np.testing.assert_array_equal(got, wide(a) @ wide(b) @ wide(c))
