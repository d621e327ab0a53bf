"""RoPE's frequencies, plain or scaled for a longer context, as a Hugging Face config gives them."""

import dataclasses
import math

import numpy as np

from pallas_models.io.settings import Settings

KINDS = "default", "linear", "dynamic", "llama3", "yarn"


@dataclasses.dataclass(frozen=True)
class Rope:
    """The options of RoPE. Every kind of scaling divides frequencies by up to `factor`.

    Linear scaling divides them all. Llama 3 and YaRN divide those that make fewer than `low` turns
    over the original `context`, keep those that make more than `high`, and interpolate between.

    Attributes:
      low: Llama 3's `low_freq_factor`, or YaRN's `beta_slow`.
      high: Llama 3's `high_freq_factor`, or YaRN's `beta_fast`.
      amplitude: What YaRN multiplies the cosines and the sines by.
      truncate: Whether YaRN rounds the ends of its interpolation to whole pairs of features.
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0
    low: float = 0.0
    high: float = 0.0
    context: int = 0
    amplitude: float = 1.0
    truncate: bool = True

    def frequencies(self, head_size: int) -> np.ndarray:
        """Returns the angle per position, in radians, for each pair of a head's features."""
        pairs = np.arange(head_size // 2)
        plain = self.theta ** -(2 * pairs / head_size)
        if self.kind == "llama3":
            turns = plain * self.context / (2 * math.pi)
            return plain * np.interp(turns, [self.low, self.high], [1 / self.factor, 1])
        if self.kind == "yarn":
            # YaRN interpolates along the pairs, between those that make `high` and `low` turns.
            first, last = (
                head_size / 2 * math.log(self.context / (2 * math.pi * turns), self.theta)
                for turns in (self.high, self.low)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            divided = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
            return plain * (1 - divided + divided / self.factor)
        return plain / self.factor


def read(settings: Settings, context: int) -> Rope:
    """Reads RoPE's options, from where transformers 4 or transformers 5 stores them."""
    theta = settings.number("rope_theta", 10_000)
    settings.one_of("partial_rotary_factor", 1)
    sections = map(settings.section, ("rope_scaling", "rope_parameters"))
    found = {_read_section(section, theta, context) for section in sections if section}
    if len(found) > 1:
        raise settings.complaint("rope_scaling and rope_parameters disagree; keep one of them")
    return found.pop() if found else Rope(theta)


def _read_section(section: Settings, theta: float, context: int) -> Rope:
    theta = section.number("rope_theta", theta)
    section.one_of("partial_rotary_factor", 1)
    older_spelling = section.one_of("type", *KINDS)
    kind = section.one_of("rope_type", *KINDS, default=older_spelling)
    if kind == "linear":
        rope = Rope(theta, kind, section.number("factor"))
    elif kind == "llama3":
        low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
        if high <= low:
            raise section.error("high_freq_factor", high, "must exceed low_freq_factor")
        original = section.size("original_max_position_embeddings", context)
        rope = Rope(theta, kind, section.number("factor"), low, high, original)
    elif kind == "yarn":
        rope = _read_yarn(section, theta, context)
    else:
        if kind == "dynamic":  # It scales only past the model's context, where no case goes.
            section.number("factor")
        rope = Rope(theta)
    section.refuse_the_rest()
    return rope


def _read_yarn(section: Settings, theta: float, context: int) -> Rope:
    if theta <= 1:
        raise section.error("rope_theta", theta, "must exceed 1")
    factor = section.number("factor")
    section.skip("finetuned")  # Only YaRN's dynamic variant reads it.
    return Rope(
        theta,
        "yarn",
        factor,
        low=section.number("beta_slow", 1),
        high=section.number("beta_fast", 32),
        context=section.size("original_max_position_embeddings", context),
        amplitude=section.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1))),
        truncate=section.one_of("truncate", True, False),
    )
