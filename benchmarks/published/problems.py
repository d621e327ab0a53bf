"""The problems that have published times, each as a call of our public functions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk

type Shape = tuple[int, ...]


class Call(NamedTuple):
    """A function and its arguments. Only those that may steer a kernel's loops hold values."""

    fn: Callable[..., Any]
    args: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A linear layer in bf16, with weights of shape (n, k)."""

    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def call(self) -> Call:
        operands = _array((self.m, self.k)), _array((self.n, self.k))
        return Call(lambda x, w: pk.matmul(x, w, transpose_b=True), operands)


@dataclasses.dataclass(frozen=True)
class Gated:
    """A gated linear unit in bf16 with silu. Its weights are (k, 2n), and its result is (m, n)."""

    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 4 * self.m * self.n * self.k

    def call(self) -> Call:
        operands = _array((self.m, self.k)), _array((self.k, 2 * self.n))
        return Call(lambda x, w: pk.gated_matmul(x, w, activation="silu"), operands)


@dataclasses.dataclass(frozen=True)
class Ragged:
    """A grouped matmul in bf16, whose rows fall into the groups at random.

    Attributes:
      transposed: The weights are (groups, n, k). We run that as the gradient of `ragged_dot`'s lhs.
    """

    m: int
    n: int
    k: int
    groups: int
    transposed: bool

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.groups}" + " transposed" * self.transposed

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def call(self) -> Call:
        # With this seed, these are the sizes that tokamax's autotuner drew.
        group_of_row = np.random.default_rng(0).choice(self.groups, self.m)
        sizes = np.bincount(group_of_row, minlength=self.groups).astype(np.int32)
        x = _array((self.m, self.k))
        if not self.transposed:
            return Call(pk.ragged_dot, (x, _array((self.groups, self.k, self.n)), sizes))

        def times_transposed(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
            unused_lhs = jnp.zeros((self.m, self.n), x.dtype)
            _, pull_back = jax.vjp(lambda lhs: pk.ragged_dot(lhs, w, sizes), unused_lhs)
            return pull_back(x)[0]

        return Call(times_transposed, (x, _array((self.groups, self.n, self.k)), sizes))


@dataclasses.dataclass(frozen=True)
class Attention:
    """One pass of attention. The backward pass gives the gradients of q, k, v and any bias."""

    dtype: str
    q: Shape
    kv: Shape
    causal: bool
    bias: Shape | None
    mask: Shape | None
    backward: bool

    @property
    def head_size(self) -> int:
        return self.q[-1]

    @property
    def label(self) -> str:
        (batch, queries, heads, head_size), (_, keys, kv_heads, _) = self.q, self.kv
        sizes = f"b={batch} q={queries} k={keys} h={heads}/{kv_heads} d={head_size}"
        options = {"causal": self.causal, "bias": self.bias, "mask": self.mask}
        return " ".join([self.dtype, sizes, *(name for name, x in options.items() if x)])

    @property
    def flops(self) -> int:
        """Counts two matmuls forward or five backward, on the scores that a causal mask leaves."""
        (batch, queries, heads, head_size), keys = self.q, self.kv[1]
        scores = queries * keys
        if self.causal:
            scores = sum(min(row + 1, keys) for row in range(queries))
        return 2 * (5 if self.backward else 2) * math.prod((batch, heads, scores, head_size))

    def call(self, config: pk.AttentionConfig | None = None) -> Call:
        q, kv = _array(self.q, self.dtype), _array(self.kv, self.dtype)
        bias = _array(self.bias, self.dtype) if self.bias else None
        mask = _random_mask(self.mask) if self.mask else None

        def forward(q: Any, k: Any, v: Any, bias: Any, mask: Any) -> jax.Array:
            return pk.attention(q, k, v, self.causal, bias=bias, mask=mask, config=config)

        if not self.backward:
            return Call(forward, (q, kv, kv, bias, mask))

        def saved(mask: Any, *operands: Any) -> Any:
            return jax.vjp(functools.partial(forward, mask=mask), *operands)[1]

        pull_back = jax.eval_shape(saved, mask, q, kv, kv, bias)
        pull_back = jax.tree.map(
            lambda x: _random_mask(x.shape) if x.dtype == bool else x, pull_back
        )
        return Call(lambda pull_back, out_grad: pull_back(out_grad), (pull_back, q))


type Problem = Matmul | Gated | Ragged | Attention


class Published(NamedTuple):
    """A time that somebody else measured for a problem, on their own kernel.

    Attributes:
      warm: Each timed call had the same buffers, so L2 may still have held them.
      fastest_seconds: The fastest run, where `seconds` is the median of several people's runs.
    """

    card: str
    problem: Problem
    seconds: float
    source: str
    warm: bool
    fastest_seconds: float | None = None

    @property
    def best_seconds(self) -> float:
        return self.fastest_seconds or self.seconds

    @property
    def project(self) -> str:
        """The source without the name of its kernel, such as "tokamax" for "tokamax (Mosaic)"."""
        return self.source.partition(" (")[0]


def _array(shape: Shape, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def _random_mask(shape: Shape) -> np.ndarray:
    """Hides half of the scores at random, as tokamax's autotuner does."""
    return np.random.default_rng(0).random(shape) < 0.5
