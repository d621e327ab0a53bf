"""XLA's direct convolution for the CIFAR-10 network, which the others are compared with."""

import jax
from jax import lax

from pallas_models.ops import XLA


@jax.custom_vjp
def xla_direct(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes `lax`'s convolution, with gradients that are also fast on a CPU.

    Inside a loop, XLA for CPUs is some 30 times slower on a convolution that is not NHWC by HWIO,
    as JAX's own gradients are not. So on a CPU the gradients are written out in that layout. An
    accelerator gets JAX's own.
    """
    return XLA.conv2d(x, kernel)


def _gradients(x: jax.Array, kernel: jax.Array, grad: jax.Array) -> tuple[jax.Array, ...]:
    return jax.vjp(XLA.conv2d, x, kernel)[1](grad)


def _gradients_on_cpu(x: jax.Array, kernel: jax.Array, grad: jax.Array) -> tuple[jax.Array, ...]:
    barrier = lax.optimization_barrier  # Keeps XLA from folding the transposes back in.
    by_channel = lax.conv_general_dilated(
        barrier(x.transpose(3, 1, 2, 0)),
        barrier(grad.transpose(1, 2, 0, 3)),
        (1, 1),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return XLA.conv2d(grad, barrier(kernel[::-1, ::-1].mT)), barrier(by_channel).transpose(
        1, 2, 0, 3
    )


xla_direct.defvjp(
    lambda x, kernel: (xla_direct(x, kernel), (x, kernel)),
    lambda operands, grad: lax.platform_dependent(
        *operands, grad, cpu=_gradients_on_cpu, default=_gradients
    ),
)
