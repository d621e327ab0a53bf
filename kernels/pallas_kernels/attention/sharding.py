"""The public `attention`. Sequences and heads may be split over devices, but positions not."""

from typing import Any

import jax

from pallas_kernels.attention import api
from pallas_kernels.op import public
from pallas_kernels.sharding import Axes, Rule

_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths", "kv_length")
_SCORES = ("batch", "heads", None, None)


def _rule(q: Any, bias: Any, mask: Any, segment_ids: Any, **_: Any) -> Rule:
    def each(arrays: Any, axes: Axes) -> list[Axes]:
        return [axes[len(axes) - x.ndim :] for x in jax.tree.leaves(arrays)]

    (heads,) = each(q, ("batch", None, "heads", None))
    operands: dict[str, Any] = dict.fromkeys("qkv", heads) | dict.fromkeys(_LENGTHS, ("batch",))
    operands |= {"bias": each(bias, _SCORES), "mask": each(mask, _SCORES)}
    return Rule(operands | {"segment_ids": each(segment_ids, ("batch", None))}, heads)


attention = public(
    api.attention, _rule, [*"qkv", "bias", "mask", *_LENGTHS], tuples=["segment_ids"]
)
