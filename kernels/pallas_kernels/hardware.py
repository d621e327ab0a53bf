"""GPU generations, the cards of each, and the choice of the card that kernels are traced for."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax

STATIC_SMEM_BYTES = 16  # Every Mosaic kernel declares one static byte, aligned to 16.
SMEM_ALIGNMENT = 1024  # Mosaic starts each buffer on this boundary.
SYSTEM_SMEM_BYTES = 1024  # What CUDA takes for itself from an SM, for each block.
WARP, SM_REGISTERS = 32, 65536


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arch:
    """A generation's limits and features. The defaults are what every one from Ampere on has.

    Attributes:
      family: Says which of an op's kernels is this generation's own.
      smem_bytes: The most shared memory that one block may use.
      sm_threads: The most threads that an SM holds at once.
      sm_blocks: The most blocks that an SM holds at once.
      max_cluster: The most blocks that a cluster may have.
      distributed_smem: A block can read the shared memory of others in its cluster.
      dependent_launch: A kernel may start before the one before it has ended (PDL).
      tma: It has bulk copies and the mbarriers that they signal.
      fp8: Its tensor cores take FP8.
      tcgen05_int8: `tcgen05.mma` has `kind::i8`.
      inline_ptx: Kernels may hold instructions that Pallas does not know.
      ref_layouts: Refs have a layout in memory, so they can be reshaped and viewed as tiles.
      accumulator_stores: An accumulator can be written, and not only added to.
      load_opcode: The SASS instruction for an asynchronous load.
      store_opcode: The SASS instruction that stores a result.
    """

    capability: tuple[int, int]
    family: str = "sm80"
    smem_bytes: int = 99 * 1024
    sm_threads: int = 2048
    sm_blocks: int = 32
    max_cluster: int = 1
    distributed_smem: bool = False
    dependent_launch: bool = False
    tma: bool = False
    fp8: bool = False
    tcgen05_int8: bool = False
    inline_ptx: bool = True
    ref_layouts: bool = True
    accumulator_stores: bool = True
    load_opcode: str = "LDGSTS"
    store_opcode: str = "STG"

    @property
    def name(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def dynamic_smem_bytes(self) -> int:
        return self.smem_bytes - STATIC_SMEM_BYTES

    def block_limits(self, threads: int, registers: int, smem_bytes: int) -> dict[str, int]:
        """Returns how many such blocks each resource lets an SM hold at once."""
        warps = -(-threads // WARP)
        # Each of an SM's four schedulers has a quarter of the registers, handed out in eights.
        warps_by_registers = 4 * (SM_REGISTERS // 4 // (WARP * -(-registers // 8) * 8))
        return {
            "threads": self.sm_threads // WARP // warps,
            "blocks per SM": self.sm_blocks,
            "registers": warps_by_registers // warps,
            "shared memory": (self.smem_bytes + SYSTEM_SMEM_BYTES)
            // (smem_bytes + SYSTEM_SMEM_BYTES),
        }


SM80 = Arch(capability=(8, 0), smem_bytes=163 * 1024)
SM86 = Arch(capability=(8, 6), sm_threads=1536, sm_blocks=16)
SM89 = Arch(capability=(8, 9), sm_threads=1536, sm_blocks=24, fp8=True)
SM90 = Arch(
    capability=(9, 0),
    family="sm90",
    smem_bytes=227 * 1024,
    max_cluster=8,
    distributed_smem=True,
    dependent_launch=True,
    tma=True,
    fp8=True,
    load_opcode="UTMALDG",
    store_opcode="UTMASTG",
)
SM100 = dataclasses.replace(SM90, capability=(10, 0), family="sm100", tcgen05_int8=True)
SM103 = dataclasses.replace(SM100, capability=(10, 3), tcgen05_int8=False)
SM120 = dataclasses.replace(
    SM89, capability=(12, 0), dependent_launch=True, tma=True, load_opcode="UTMALDG"
)
# JAX's interpreter runs Hopper kernels, but has no memory layouts and no PTX.
INTERPRETER_ARCH = dataclasses.replace(
    SM90,
    distributed_smem=False,
    dependent_launch=False,
    inline_ptx=False,
    ref_layouts=False,
    accumulator_stores=False,
)
# No GPU at all: each op runs its reference.
XLA_ARCH = dataclasses.replace(SM90, family="xla")
ARCHS = {arch.capability: arch for arch in (SM80, SM86, SM89, SM90, SM100, SM103, SM120)}


def arch_of(capability: tuple[int, int]) -> Arch:
    """An unlisted generation copies the last earlier one of its major version, or else sm_86."""
    earlier = (x for known, x in ARCHS.items() if (capability[0], 0) <= known <= capability)
    like = max(earlier, key=lambda arch: arch.capability, default=SM86)
    return dataclasses.replace(like, capability=capability)


# What L2 gives each SM in a cycle of the boost clock, by the major version of the generation.
_L2_BYTES_PER_CYCLE = {
    8: 34.7,  # TileSight's model of an A100 has 5.3 TB/s. NVIDIA's peak is 7.2.
    9: 41.3,  # Kernels with published times draw up to 10.8 TB/s on an H100.
    10: 57.8,  # Chips and Cheese measured 16.8 TB/s across both halves of a B200.
}


@dataclasses.dataclass(frozen=True)
class Card:
    """What the kernels and the cost models need to know about one product.

    Attributes:
      device_kind: Its name, as JAX reports it.
      datasheet_tflops: The peak for dense bf16 matmuls that are summed in float32.
      datasheet_gbps: The peak bandwidth of its memory.
      known: False if the rates are borrowed from another card. They are then no bound on a time.
      int8_rate: The int8 rate over the bf16 rate. A GeForce card has half the usual bf16 rate.
      sustained_share: The bf16 rate that cuBLAS reaches on one large shape in ten, over the
        datasheet's peak. A card with no published times borrows the share of a similar one.
      clock_headroom: The highest clock that it runs at, over the one that it is rated at.
    """

    name: str
    device_kind: str
    arch: Arch
    sms: int
    boost_ghz: float
    datasheet_tflops: float
    datasheet_gbps: float
    l2_bytes: int = 50 * 2**20
    known: bool = True
    int8_rate: float = 2
    sustained_share: float = 798 / 989
    clock_headroom: float = 1

    def rate(self, precision: str | None) -> float:
        """Returns the tensor cores' rate for a type, over their rate for bf16."""
        return {"tf32": 0.5, "fp8": 2, "int8": self.int8_rate}.get(precision or "", 1)

    @property
    def sustained_tflops(self) -> float:
        return self.datasheet_tflops * self.sustained_share

    # Under load, an H100 SXM sustains 3.0 of 3.35 TB/s and 1.755 of 1.98 GHz.
    @property
    def sustained_gbps(self) -> float:
        return self.datasheet_gbps * 3000 / 3350

    @property
    def sustained_hertz(self) -> float:
        return self.boost_ghz / 1.98 * 1.755e9

    @property
    def l2_gbps(self) -> float:
        """The rate at which all SMs together can read from L2."""
        bytes_per_cycle = _L2_BYTES_PER_CYCLE.get(self.arch.capability[0], 32)
        return bytes_per_cycle * self.sms * self.boost_ghz

    def resident_clusters(self, size: int) -> int:
        """Returns how many clusters are sure to run at once, if each block needs a whole SM.

        A cluster lies within one GPC. A GPC has up to 18 SMs, in pairs, and how many of them work
        differs from chip to chip. So this takes the worse of GPCs of 16 and of 18.
        """
        splits = ((gpc, *divmod(self.sms, gpc)) for gpc in (16, 18))
        return max(1, min(full * (gpc // size) + rest // size for gpc, full, rest in splits))


H100 = Card("h100", "NVIDIA H100 80GB HBM3", SM90, 132, 1.98, 989, 3350)
_LIKE_A100 = functools.partial(Card, sustained_share=258 / 312)
_LIKE_L40S = functools.partial(Card, sustained_share=235 / 362)
_B200 = functools.partial(Card, sustained_share=1590 / 2250)
_GB200 = functools.partial(Card, sustained_share=1732 / 2500)
_B300 = functools.partial(Card, sustained_share=1714 / 2250)
_GB300 = functools.partial(Card, sustained_share=1946 / 2500)
# Desktop cards boost past their rating. An RTX 5090 is rated at 2.407 GHz and may reach 3.09.
_BOOST = 3.09 / 2.407
_GEFORCE = functools.partial(Card, int8_rate=4, sustained_share=1, clock_headroom=_BOOST)
_WORKSTATION = functools.partial(_LIKE_A100, clock_headroom=_BOOST)
_SM103 = arch_of((10, 3))
# The makers' figures. Those of the GB200, B300, GB300 and A6000 come from the device descriptions
# in XLA's CUDA plugin, and their TFLOP/s from the table in torchtitan's tools/utils.py.
CARDS = {
    card.name: card
    for card in (
        H100,
        Card("h100-pcie", "NVIDIA H100 PCIe", SM90, 114, 1.755, 756, 2000),
        Card("h100-nvl", "NVIDIA H100 NVL", SM90, 132, 1.785, 835, 3900),
        Card("h200", "NVIDIA H200", SM90, 132, 1.98, 989, 4800, 60 * 2**20),
        Card("h200-nvl", "NVIDIA H200 NVL", SM90, 132, 1.785, 835, 4800, 60 * 2**20),
        Card("gh200", "NVIDIA GH200 480GB", SM90, 132, 1.98, 989, 4000, 60 * 2**20),
        _LIKE_A100("a100", "NVIDIA A100-SXM4-80GB", SM80, 108, 1.41, 312, 2039, 40 * 2**20),
        _LIKE_A100("a100-40gb", "NVIDIA A100-SXM4-40GB", SM80, 108, 1.41, 312, 1555, 40 * 2**20),
        _LIKE_A100("a100-pcie", "NVIDIA A100 80GB PCIe", SM80, 108, 1.41, 312, 1935, 40 * 2**20),
        _LIKE_A100(
            "a100-pcie-40gb", "NVIDIA A100-PCIE-40GB", SM80, 108, 1.41, 312, 1555, 40 * 2**20
        ),
        _LIKE_A100("a10", "NVIDIA A10", SM86, 72, 1.695, 125, 600, 6 * 2**20),
        _WORKSTATION("a6000", "NVIDIA RTX A6000", SM86, 84, 1.8, 154.8, 768, 6 * 2**20),
        _LIKE_L40S("l4", "NVIDIA L4", SM89, 58, 2.04, 121, 300, 48 * 2**20),
        _LIKE_L40S("l40s", "NVIDIA L40S", SM89, 142, 2.52, 362, 864, 96 * 2**20),
        _GEFORCE("rtx4090", "NVIDIA GeForce RTX 4090", SM89, 128, 2.52, 165.2, 1008, 72 * 2**20),
        _GEFORCE("rtx5090", "NVIDIA GeForce RTX 5090", SM120, 170, 2.407, 209.5, 1792, 96 * 2**20),
        _B200("b200", "NVIDIA B200", SM100, 148, 1.965, 2250, 7700, 126 * 2**20),
        _GB200("gb200", "NVIDIA GB200", SM100, 152, 2.062, 2500, 7928, 129 * 2**20),
        _B300("b300", "NVIDIA B300 SXM6 AC", _SM103, 148, 2.032, 2250, 7700, 126 * 2**20),
        _GB300("gb300", "NVIDIA GB300", _SM103, 152, 2.07, 2500, 7928, 129 * 2**20),
    )
}


def card_of(device: Any) -> Card | None:
    """Returns the card behind a JAX device, if it is NVIDIA's and from Ampere on."""
    found = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    if device.platform != "gpu" or not found or int(found[1]) < 8:
        return None
    for card in CARDS.values():
        if (card.device_kind, card.sms) == (device.device_kind, device.core_count):
            return card
    capability, kind = (int(found[1]), int(found[2])), re.sub(r"\W+", "-", device.device_kind)
    return scaled(f"{kind.lower()}-{device.core_count}sm", device.core_count, arch_of(capability))


def scaled(name: str, sms: int, arch: Arch = SM90) -> Card:
    """Makes up a card with `sms` SMs, each as fast as those of a listed card of its generation."""
    alike = (card for card in CARDS.values() if card.arch.capability <= arch.capability)
    like = max(alike, key=lambda card: card.arch.capability)
    return dataclasses.replace(
        like,
        name=name,
        device_kind=name,
        arch=arch,
        sms=sms,
        datasheet_tflops=like.datasheet_tflops * sms / like.sms,
        datasheet_gbps=like.datasheet_gbps * sms / like.sms,
        known=False,
    )


# JAX's interpreter counts as a card. With two SMs, a small problem gives a block several tiles.
INTERPRETER = scaled("interpreter", 2, INTERPRETER_ARCH)
XLA = scaled("xla", H100.sms, XLA_ARCH)

_chosen = jax.make_user_context(None)


@contextlib.contextmanager
def target(name: str | Card) -> Iterator[None]:
    """Chooses what the kernels are traced for, inside a `with` block.

    Outside the block, the target is the default device's card, or JAX's interpreter on a CPU. The
    target is part of `jit`'s cache key.

    Args:
      name: A card such as "h100" or "a100", or "interpreter". With "xla", no kernel is used and
        every op runs in XLA's own operations, on any device.
    """
    known = CARDS | {INTERPRETER.name: INTERPRETER, XLA.name: XLA}
    if not (card := name if isinstance(name, Card) else known.get(name.lower())):
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(known)}")
    with _chosen(card):
        yield


def current_card() -> Card:
    """Returns the card to trace for: the one that `target` names, or the default device's."""
    if _chosen.value is not None:
        return _chosen.value
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if card := INTERPRETER if device.platform == "cpu" else card_of(device):
        return card
    raise RuntimeError(
        f"these kernels need an NVIDIA GPU from Ampere on, not {device.device_kind}; "
        'under pallas_kernels.target("xla"), XLA runs the same ops on any device'
    )


def on_xla() -> bool:
    """Whether ops are to run their references. Only `target("xla")` chooses that."""
    return _chosen.value == XLA
