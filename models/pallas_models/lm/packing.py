"""The options and the tensors of GPTQ and AWQ checkpoints, and random tensors in their layouts."""

import dataclasses
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_models.io.errors import InputError
from pallas_models.io.settings import REQUIRED, Settings

type Tensors = Mapping[str, Any]  # One projection's, by the last part of their names.

PER_WORD = 8  # The 4-bit values in an int32.
LEAST_GROUP = 32
VALUES_STD = 4.6  # The standard deviation of whole numbers that are uniform from 0 to 15.
PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
# These say how the values were chosen, or which of transformers' kernels multiplies them.
INERT = re.compile(
    r"damp_.*|true_sequential|act_group_aware|dataset|tokenizer|batch_size|model_seqlen|meta"
    r"|block_name_to_quantize|module_name_preceding_first_block"
    r"|cache_block_outputs|model_name_or_path|model_file_base_name|backend|.*exllama.*"
    r"|use_cuda_fp16|max_input_length|do_fuse|fuse_max_seq_len|modules_to_fuse"
)


@dataclasses.dataclass(frozen=True)
class Packing:
    """The layout of the int4 matrices in a model's blocks.

    Attributes:
      format: "awq", or GPTQ's "gptq" or "gptq_v2", which store their zero points differently.
      group_size: How many rows share a scale. With -1, all of them do.
      symmetric: Whether every zero point is 8.
      act_order: Whether a group's rows are scattered, as `g_idx` says.
    """

    format: str
    group_size: int
    symmetric: bool
    act_order: bool

    def within(self, width: int) -> "Packing":
        """Returns this layout with groups that divide `width`."""
        size = self.group_size if self.group_size == -1 else math.gcd(self.group_size, width)
        return dataclasses.replace(self, group_size=size)

    def shapes(self, k: int, n: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the tensors that hold a (k, n) matrix."""
        groups = 1 if self.group_size == -1 else k // self.group_size
        shared = {"scales": (groups, n), "qzeros": (groups, n // PER_WORD)}
        if self.format == "awq":
            return {"qweight": (k, n // PER_WORD), **shared}
        return {"qweight": (k // PER_WORD, n), **shared, "g_idx": (k,)}

    def join(self, projections: Mapping[str, Tensors]) -> pk.QuantizedWeights:
        """Makes one matrix of projections that share an input, with their values as stored."""
        (first, tensors), parts = next(iter(projections.items())), projections.values()
        g_idx = tensors.get("g_idx")
        for name, other in projections.items():
            if not np.array_equal(other.get("g_idx", ()), tensors.get("g_idx", ())):
                raise InputError(f"{name} and {first} share an input, but their g_idx differ")
        qweight = jnp.concatenate([part["qweight"] for part in parts], axis=1)
        scales = jnp.concatenate([part["scales"] for part in parts], axis=1)
        # These are never traced, so that zero points which are all 8 can be left out.
        qzeros = np.concatenate([part["qzeros"] for part in parts], axis=1)
        try:
            if self.format == "awq":
                return pk.from_awq(qweight, scales, qzeros)
            return pk.from_gptq(
                qweight,
                scales,
                qzeros,
                g_idx,
                checkpoint_format=self.format,
                group_size=self.group_size,
            )
        except ValueError as error:
            raise InputError(f"{first}: {error}") from None

    def draw(self, seed: int, name: str, k: int, n: int) -> Tensors:
        """Returns random tensors for a (k, n) matrix that keeps the size of its input."""
        shapes = self.shapes(k, n)
        own_seed = zlib.crc32(f"{seed} {name}".encode()) >> 1
        qweight, scales = _draw_values(own_seed, k**-0.5, shapes["qweight"], shapes["scales"])
        # Every zero point is 8, which the "gptq" format stores as 7, or else they are 6 to 9.
        centre = 0x77777777 if self.format == "gptq" else 0x88888888
        words = [centre] if self.symmetric else [0x67789876, 0x87667987]
        qzeros = np.random.default_rng(n).choice(np.uint32(words), shapes["qzeros"]).view(np.int32)
        tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros}
        if self.act_order:  # Projections that share an input must share their order too.
            tensors["g_idx"] = np.random.default_rng(k).permutation(k) % shapes["scales"][0]
        return tensors


@jax.jit(static_argnums=(2, 3))
def _draw_values(
    seed: int, std: float, qweight_shape: tuple[int, ...], scales_shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    for_values, for_scales = jax.random.split(jax.random.key(seed, impl="rbg"))
    # Scales of both signs keep the matrix's mean at 0, whatever its zero points are.
    scales = jax.random.normal(for_scales, scales_shape) * std / VALUES_STD
    words = jax.random.bits(for_values, qweight_shape, jnp.uint32)
    return words.view(jnp.int32), scales.astype(jnp.float16)


def read(settings: Settings, inputs: Sequence[int]) -> Packing | None:
    """Reads a config's `quantization_config`. `inputs` are the k of the blocks' matrices."""
    if not (section := settings.section("quantization_config")):
        return None
    method = section.one_of("quant_method", "gptq", "awq", default=REQUIRED)
    section.one_of("bits", 4)
    group_size = section.size("group_size", 128, minimum=-1)
    if group_size != -1 and (not group_size or group_size % LEAST_GROUP):
        raise section.error("group_size", group_size, f"must be -1 or a multiple of {LEAST_GROUP}")
    for k in inputs:
        if k % (multiple := max(group_size, LEAST_GROUP)):
            raise section.error(
                "group_size", group_size, f"needs widths in multiples of {multiple}, not {k}"
            )
    if method == "awq":
        for spelling in ("version", "format", "checkpoint_format"):
            section.one_of(spelling, "gemm")
        section.one_of("zero_point", True)
        section.skip("sym")
        format, symmetric, act_order = "awq", False, section.one_of("desc_act", False)
    else:
        spellings = [name for name in ("format", "checkpoint_format") if name in section]
        format, *others = [section.one_of(x, "gptq", "gptq_v2") for x in spellings] or ["gptq"]
        if others and others != [format]:
            raise section.complaint("format and checkpoint_format disagree; keep one of them")
        symmetric = section.one_of("sym", True, False)
        act_order = section.one_of("desc_act", False, True)
        # With static groups, only the order of quantising changes, and the rows stay in order.
        act_order &= not section.one_of("static_groups", False, True)
    for name in ("lm_head", "is_marlin_format"):
        section.one_of(name, False)
    section.one_of("pack_dtype", "int32")
    section.one_of("dynamic", {})
    section.one_of("modules_to_not_convert", [], ["lm_head"])
    chosen = section.text_of("modules_in_block_to_quantize")
    if chosen and (missing := [name for name in PROJECTIONS if f"{name}_proj" not in chosen]):
        raise section.complaint(
            f"modules_in_block_to_quantize leaves out {missing[0]}_proj, but blocks that are only "
            "partly quantised are not implemented"
        )
    section.refuse_the_rest(also_inert=INERT)
    return Packing(format, group_size, symmetric, act_order)
