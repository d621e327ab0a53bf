"""What JAX's Pallas interpreter can run, in the form that `Impl.interpret` takes."""

import jax

# True if the interpreter runs a `wgmma` with an operand in registers, or else the reason why not.
INTERPRETS_REGISTER_OPERANDS: bool | str = jax.__version_info__ >= (0, 12) or (
    "JAX 0.11 cannot interpret wgmma with an operand in registers"
)
