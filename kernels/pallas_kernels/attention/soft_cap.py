"""The soft cap, which turns a scaled score x into the logit `cap * tanh(x / cap)`.

A kernel replaces its scores by the tanh, and from there on uses the cap as their scale.

The hardware's `tanh.approx` has 11 bits. Under a cap of 50 it may move a large logit by 0.02, and
so its weight by 2%, which is several times the rounding of a bfloat16 result. We use `exp2` and
`rsqrt` instead. That takes one more special-function instruction, and leaves an error of 1e-5.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.softmax import LOG2_E

# The form with `exp2` is off by about 2^-22 even near 0, and the cap multiplies that. Under a cap
# above this one, small arguments take the first terms of tanh's series instead.
LARGEST_CAP_WITHOUT_SERIES = 256
SERIES_RANGE = 1 / 8


def apply(problem: Problem, scores: jax.Array, scale: float) -> jax.Array:
    """Returns `tanh(scale * scores / cap)`, or the scores themselves if the call has no cap."""
    if problem.soft_cap is None:
        return scores
    factor = scale / problem.soft_cap
    # tanh(x) = 1 - 2 / (1 + exp(2x)). A division takes four more instructions than `rsqrt` does.
    root = lax.rsqrt(0.5 + 0.5 * jnp.exp2(scores * (2 * LOG2_E * factor)))
    tanh = 1 - root * root
    if problem.soft_cap <= LARGEST_CAP_WITHOUT_SERIES:
        return tanh
    x = scores * factor
    series = x + x * (x * x) * (x * x * (2 / 15) - 1 / 3)
    return jnp.where(abs(x) < SERIES_RANGE, series, tanh)


def logit_scale(problem: Problem, scale: float) -> float:
    """Returns the factor that turns the result of `apply` into logits."""
    return scale if problem.soft_cap is None else problem.soft_cap


def slope(tanh: jax.Array) -> jax.Array:
    """Returns the derivative of a logit by its scaled score, from the result of `apply`.

    It is 0 where a mask has set that result to -inf.
    """
    return jnp.maximum(1 - tanh * tanh, 0)
