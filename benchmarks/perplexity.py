"""What lower precision does to each language model: `python benchmarks/perplexity.py`.

It runs XLA's ops. Pallas rows multiply by the same quantised values and scales.
"""

import jax
import jax.numpy as jnp

from pallas_bench.suites.language.models import centred
from pallas_models.lm import gpt2, llama, text, weights
from pallas_models.ops import XLA, Ops

# Written for this script by a language model, so it was in no model's training data.
TEXT = """\
The ferry to the island leaves at six, and in winter the only passengers are the postman and a \
crate of bread. My aunt ran the shop there for thirty years. She sold rope, tea, batteries and \
stamps, and she kept her accounts in a school notebook with a pencil tied to it. When the weather \
closed in, the boat might not come for a week, so she learned to read the sky and order early.

One autumn an engineer arrived to replace the lamp in the lighthouse. He expected to stay two \
days and stayed nineteen. The new lamp was smaller than a kettle, and it used less power than the \
shop's freezer, but it would not turn at the right speed. Every evening he climbed the stairs with \
a stopwatch, counted the flashes, and came down shaking his head. In the end it was my aunt who \
asked whether he had checked the stopwatch. He had not. It ran four seconds slow in every minute.

She told this story whenever someone was too sure of a number. Measure twice, she said, and then \
measure the ruler. The engineer sent her a card each year until he died, and the light still \
passes over the harbour once every ten seconds, as the charts say it should.
"""
PRECISIONS = ("float32", None), ("bfloat16", None), ("bfloat16", "int8"), ("bfloat16", "int4")


def logits(
    found: weights.Weights, tokens: jax.Array, dtype: str, weight_type: str | None
) -> jax.Array:
    quantizer = Ops(weight_type=weight_type) if weight_type else None
    arrays = found.load(dtype)
    arrays = found.quantize(arrays, quantizer) if quantizer else arrays

    def forward(arrays: weights.Arrays) -> jax.Array:
        model = found.outline(dtype, quantizer).merge(arrays)
        return centred(model.vocabulary.logits(model(tokens[None], XLA)[0][0], XLA))

    return jax.jit(forward)(arrays)


def main() -> None:
    print("model | tokens | precision | perplexity | logit error")
    for family in (gpt2.FAMILY, llama.FAMILY):
        found = weights.find(family, None)
        tokens, exact = jnp.array(text.codec(found).encode(TEXT)), None
        for dtype, weight_type in PRECISIONS:
            got = logits(found, tokens[:-1], dtype, weight_type)
            exact = got if exact is None else exact
            perplexity = jnp.exp(XLA.cross_entropy(got, tokens[1:]).mean())
            error = jnp.linalg.norm(got - exact) / jnp.linalg.norm(exact)
            precision = f"{dtype} with {weight_type} weights" if weight_type else dtype
            print(f"{found.name} | {len(tokens)} | {precision} | {perplexity:.2f} | {error:.3f}")


if __name__ == "__main__":
    main()
