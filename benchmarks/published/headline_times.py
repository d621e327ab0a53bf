"""The published figures that stand beside the headline kernels. An H100 ran all but one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from published import best_times
from published.best_times import Times
from published.problems import Attention, Gated, Matmul, Problem


class Figure(NamedTuple):
    """A rate that somebody else measured, in the unit of its headline.

    Attributes:
      same_shape: It is for the headline's own shape. Otherwise it is the best rate of its kernel.
    """

    source: str
    rate: float
    same_shape: bool = True


def _int8_titles(m: int) -> list[str]:
    return [f"bf16×int8{form}, {m}×{n}×6144" for form in (" packed", "") for n in (12160, 5760)]


# Figures from the projects' own pages, which no package holds, and the headlines that each is for.
REPORTED: dict[Figure, Sequence[str]] = {
    Figure("JAX", 685, same_shape=False): _int8_titles(7040),
    Figure("DeepGEMM, FP8", 2670, same_shape=False): _int8_titles(64),
    Figure("XLA", 117): ["tf32, 1024³"],
    Figure("fast.cu", 808): ["bf16, 8192³"],
    Figure("fast.cu", 3240, same_shape=False): ["Full sum, 1 GiB"],
    Figure("QuACK", 3000, same_shape=False): [
        "Softmax, 1 GiB, 4,096 wide",
        "Softmax, 1 GiB, 262,144 wide",
    ],
    Figure("DeepGEMM, H800", 1550, same_shape=False): ["FP8 with block scales, 4096×7168×16384"],
    Figure("tokamax", 731, same_shape=False): ["Grouped bf16, 8192×7168×2048/16"],
}


def _causal_attention(heads: int, head_size: int) -> Attention:
    shape = 4, 4096, heads, head_size
    return Attention("bfloat16", shape, shape, causal=True, bias=None, mask=None, backward=False)


# The headlines whose own problem has a time in the packages. Their rates are in TFLOP/s.
IN_THE_DATA: dict[str, tuple[Callable[[], Times], Problem]] = {
    "bf16, 4096³": (lambda: best_times.matmuls("h100"), Matmul(4096, 4096, 4096)),
    "bf16, 8192³": (lambda: best_times.matmuls("h100"), Matmul(8192, 8192, 8192)),
    "Causal attention, forward": (
        lambda: best_times.attention("h100", False),
        _causal_attention(16, 128),
    ),
    "Causal attention, 8 heads of 256": (
        lambda: best_times.attention("h100", False),
        _causal_attention(8, 256),
    ),
    "Gated bf16, 25600×1536×384": (lambda: best_times.gated("h100"), Gated(25600, 1536, 384)),
}


def figures(title: str) -> list[Figure]:
    """Returns a headline's published figures, with the best first."""
    found = [figure for figure, titles in REPORTED.items() if title in titles]
    if title in IN_THE_DATA:
        times, problem = IN_THE_DATA[title]
        (published,) = (one for one in times().best if one.problem == problem)
        found.append(Figure(published.project, problem.flops / published.best_seconds / 1e12))
    return sorted(found, key=lambda figure: -figure.rate)
