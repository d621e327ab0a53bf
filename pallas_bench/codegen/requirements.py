"""What a traced function needs of a card. On the wrong one, the compiler may abort the process."""

import jax
from jax.extend.core import Jaxpr

from pallas_bench import compat
from pallas_bench.errors import Unsupported
from pallas_kernels.hardware import CARDS, Card

# The last is one of our ops under an Auto mesh, whose kernels appear only when it is lowered.
KERNEL_PRIMITIVES = ("pallas_call", "mpmd_map", "mosaic_gpu_p", "pallas_partitioned")
# For the start of a primitive's name: the feature, the GPUs that have it, and their major versions.
_INSTRUCTIONS = {
    "wgmma": ("wgmma", "a Hopper GPU", range(9, 10)),
    "tcgen05": ("tcgen05", "a Blackwell data-centre GPU", range(10, 12)),
    "async_load_tmem": ("tensor memory", "a Blackwell data-centre GPU", range(10, 12)),
    "async_store_tmem": ("tensor memory", "a Blackwell data-centre GPU", range(10, 12)),
    "try_cluster_cancel": ("cluster launch control", "a Blackwell GPU", range(10, 99)),
    "copy_smem_to_gmem": ("TMA", "a Hopper GPU or a later one", range(9, 99)),
    "commit_smem": ("a proxy fence", "a Hopper GPU or a later one", range(9, 99)),
    "barrier_wait": ("an mbarrier wait", "a Hopper GPU or a later one", range(9, 99)),
    "griddepcontrol": ("dependent launch", "a Hopper GPU or a later one", range(9, 99)),
    "set_max_registers": ("setmaxnreg", "a Hopper GPU or a later one", range(9, 99)),
}


def holds_kernel(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name in KERNEL_PRIMITIVES for equation in compat.equations(jaxpr))


def holds_triton_kernel(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name == "pallas_call" for equation in compat.equations(jaxpr))


def check(jaxpr: Jaxpr, card: Card) -> None:
    """Raises `Unsupported` if the function has a kernel that this card or this JAX cannot run."""
    names = set()
    for equation in compat.equations(jaxpr):
        names.add(name := equation.primitive.name)
        params = type(equation.params.get("compiler_params")).__module__
        if name == "pallas_call" and ".mosaic" in params:
            raise Unsupported(
                f"on a GPU, JAX {jax.__version__} runs `pl.pallas_call` only with Triton; for "
                "Mosaic GPU, use `plgpu.kernel` and give the BlockSpecs to `plgpu.emit_pipeline`"
            )
    for start, (what, needs, majors) in _INSTRUCTIONS.items():
        if card.arch.capability[0] not in majors and any(x.startswith(start) for x in names):
            fitting = (one.name for one in CARDS.values() if one.arch.capability[0] in majors)
            other = next(fitting, None)
            raise Unsupported(
                f"it uses {what}, which needs {needs}, and {card.name} is {card.arch.name}"
                + (f"; --device=cpu --card={other} checks it" if other else "")
            )
