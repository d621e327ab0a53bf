"""The epilogue: what a matmul or a convolution does to its sums before it stores them."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

type Activation = Callable[[jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Epilogue[T]:
    """Computes `activation(sums * scales + bias) + input`. Any of the parts may be missing.

    It is a pytree, so one value describes the epilogue all the way: `T` is an array outside a
    kernel, a ref as a kernel's argument, and a tile in registers when the kernel calls `apply`.

    Attributes:
      scales: Factors of the sums, such as the scales of the columns of quantised weights.
      bias: One value for each column.
      input: An array in the result's shape. It is a residual, unless `derivative` is set.
      activation: The name of one of `ACTIVATIONS`.
      derivative: The name of an activation. For a gradient, the sums are multiplied by its
        derivative at `input`, in place of the activation and the residual.
      saves_linear: Whether a second result holds the values before the activation.
      gated: Whether the first half of the columns gates the second, so that the result is
        `activation(gate) * up`. It then has no input, and `saves_linear` saves each half by itself.
    """

    scales: tuple[T, ...] = ()
    bias: T | None = None
    input: T | None = None
    activation: str | None = dataclasses.field(default=None, metadata={"static": True})
    derivative: str | None = dataclasses.field(default=None, metadata={"static": True})
    saves_linear: bool = dataclasses.field(default=False, metadata={"static": True})
    gated: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def results(self) -> int:
        """The number of arrays that `apply` returns."""
        return 1 + self.saves_linear * (2 if self.gated else 1)

    def apply(self: Epilogue[jax.Array], sums: jax.Array) -> list[jax.Array]:
        """Returns the results in float32. They are the same inside a kernel and outside it."""
        return self._compute(sums, ACTIVATIONS, widen=_to_float32)

    def reference(self: Epilogue[jax.Array], sums: jax.Array) -> jax.Array:
        """Returns the result as a JAX program has it: from `jax.nn`, in the arrays' own types."""
        return self._compute(sums, _JAX_ACTIVATIONS, widen=lambda x: x)[0]

    def linear(self: Epilogue[jax.Array], sums: jax.Array) -> jax.Array:
        """Applies only the scales and the bias. A gated kernel does so for each half."""
        return self._linear(sums, _to_float32)

    def gate(self, gate: jax.Array, up: jax.Array) -> list[jax.Array]:
        """Returns the results of a gated epilogue, given `linear` of each half."""
        return self._gate(gate, up, ACTIVATIONS)

    def _linear(self: Epilogue[jax.Array], sums: jax.Array, widen: Activation) -> jax.Array:
        linear = widen(sums)
        if self.scales:
            linear = linear * functools.reduce(operator.mul, self.scales)
        return linear if self.bias is None else linear + widen(self.bias)

    def _gate(
        self, gate: jax.Array, up: jax.Array, activations: Mapping[str, Activation]
    ) -> list[jax.Array]:
        out = (activations[self.activation](gate) if self.activation else gate) * up
        return [out, gate, up] if self.saves_linear else [out]

    def _compute(
        self: Epilogue[jax.Array],
        sums: jax.Array,
        activations: Mapping[str, Activation],
        widen: Activation,
    ) -> list[jax.Array]:
        linear = self._linear(sums, widen)
        if self.gated:
            gate, up = jnp.split(linear, 2, axis=-1)
            return self._gate(gate, up, activations)
        if self.derivative:
            assert self.input is not None
            return [_PULL_BACKS[self.derivative](widen(self.input), linear)]
        out = activations[self.activation](linear) if self.activation else linear
        if self.input is not None:
            out = out + widen(self.input)
        return [out, linear] if self.saves_linear else [out]

    def load_vectors[U](self, load: Callable[[T], U]) -> Epilogue[U]:
        """Returns the epilogue with the scales and then the bias loaded, and no input yet."""
        return Epilogue(
            scales=tuple(map(load, self.scales)),
            bias=None if self.bias is None else load(self.bias),
            activation=self.activation,
            derivative=self.derivative,
            saves_linear=self.saves_linear,
            gated=self.gated,
        )

    def map_vectors(self, function: Callable[[T], T]) -> Epilogue[T]:
        """Returns the epilogue with `function` applied to the scales and the bias."""
        return self.load_vectors(function).with_input(self.input)

    def with_input(self, input: T | None) -> Epilogue[T]:
        return dataclasses.replace(self, input=input)

    def with_row_axis(self: Epilogue[jax.Array]) -> Epilogue[jax.Array]:
        """Makes each (batch, n) vector (batch, 1, n), which broadcasts over (batch, m, n) sums."""
        return self.map_vectors(lambda x: x[:, None] if x.ndim == 2 else x)


def _to_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def name_of(activation: str | Activation | None) -> str | None:
    """Returns the name of an activation that is given as a name, or as its `jax.nn` function."""
    if activation is None:
        return None
    for name, function in _JAX_ACTIVATIONS.items():
        if activation == name or activation is function:
            return name
    raise ValueError(f"activation must be 'gelu', 'silu', 'relu' or None, not {activation!r}")


def pulled_back(activation: str, linear: jax.Array, grad: jax.Array) -> jax.Array:
    """Returns the float32 gradient of `linear`, given that of `activation(linear)`, using XLA."""
    # If JAX differentiated the forms below, they would overflow on the way to 0 and give NaN.
    _, pull_back = jax.vjp(_JAX_ACTIVATIONS[activation], linear.astype(jnp.float32))
    return pull_back(grad.astype(jnp.float32))[0]


# The kernels' forms of the activations avoid `tanh`, whose one-instruction form is accurate to only
# 11 bits. The hardware's `exp2` and reciprocal are accurate in all but the last two bits.

_LOG2_E = math.log2(math.e)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _gelu_gate(x: jax.Array) -> jax.Array:
    """Returns the gate of gelu's tanh form, using that (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    scale = -_GELU_SLOPE * _LOG2_E
    return 1 / (1 + jnp.exp2(x * (scale + scale * _GELU_CUBIC * x * x)))


def _gelu_derivative(x: jax.Array) -> jax.Array:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * (_GELU_SLOPE + 3 * _GELU_SLOPE * _GELU_CUBIC * x * x)


def _sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp2(x * -_LOG2_E))


def _silu_derivative(x: jax.Array) -> jax.Array:
    gate = _sigmoid(x)
    return gate + x * gate * (1 - gate)


ACTIVATIONS: dict[str, Activation] = {
    "gelu": lambda x: x * _gelu_gate(x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: jnp.where(x <= 0, 0.0, x),  # This comparison keeps NaN.
}
_JAX_ACTIVATIONS: dict[str, Activation] = {name: getattr(jax.nn, name) for name in ACTIVATIONS}
# Each takes an activation's argument and the gradient of its result.
_PULL_BACKS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "gelu": lambda x, grad: grad * _gelu_derivative(x),
    "silu": lambda x, grad: grad * _silu_derivative(x),
    "relu": lambda x, grad: jnp.where(x > 0, grad, 0.0),
}
