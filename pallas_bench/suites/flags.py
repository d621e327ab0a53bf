"""The flags that suites take, and their checks."""

import math
import os
from collections.abc import Sequence

from pallas_bench.errors import UsageError
from pallas_bench.options import Flag, names

MAX_PROMPT_BYTES = 2**20
# Maps the names that `--dtypes` takes to the names that the suites get.
DTYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "tf32": "float32",
    "bf16_i8": "int8",
}
DTYPES |= {x: x for x in ("bf16_i4", "bf16_i4_zeros", "bf16_f8", "f8_f8", "f8_f8_blocks", "i8_i8")}


def _dtypes(listed: str | Sequence[str]) -> tuple[str, ...]:
    """Parses `--dtypes`. A type can be given by its key in `DTYPES` or by its value."""
    spellings = DTYPES | {name: name for name in DTYPES.values()}
    listed = [listed] if isinstance(listed, str) else listed
    given = names([name.lower().replace("fp", "f") for name in listed])
    if unknown := [name for name in given or ("",) if name not in spellings]:
        raise UsageError(f"--dtypes: unknown type {unknown[0]!r}; choose from {', '.join(DTYPES)}")
    return names([spellings[name] for name in given])


def _prompt(text: str | None) -> str | None:
    try:
        if len((text or "").encode()) > MAX_PROMPT_BYTES:
            raise UsageError("--prompt is longer than the limit of 1 MiB")
    except UnicodeEncodeError:
        raise UsageError("--prompt is not valid UTF-8") from None
    return text


def _temperature(value: float) -> float:
    if not 0 <= value < math.inf:
        raise UsageError(f"--temperature must be 0 or more, not {value:g}")
    return value


def _count_flag(most: int, text: str) -> Flag:
    return Flag("integer", None, text, lower_bound=1, upper_bound=most)


TYPES = {
    "dtypes": Flag(
        "list", "bf16", f"For sweep, reduction and attention: {', '.join(DTYPES)}.", _dtypes
    )
}
SHAPES = {
    "shapes": Flag(
        "list",
        None,
        "For sweep: MxNxK, BxMxNxK, or a list such as squares. For reduction: ROWSxWIDTH. "
        "For attention: BxTxSxNxKxH.",
        names,
    )
}
SIZES_FILE = {
    "sizes_file": Flag("string", None, "For sweep: a file with one shape a line, as mmperf's."),
}
MODEL = {
    "weights": Flag(
        "string",
        None,
        "A hub name or a folder; random, random:SIZE or random:config.json for seeded weights "
        "with no download; or one for each suite, as gpt2=A,llama=B.",
    ),
    "prompt": Flag("string", None, 'The text to continue ("Hello."), or to draw.', _prompt),
}
DECODING = MODEL | {
    "count": Flag("integer", 10, "Tokens to generate.", lower_bound=1),
    "temperature": Flag("float", 0, "0 takes the likeliest token; more samples.", _temperature),
}
STEPS = {
    "steps": _count_flag(10_000, "Training steps for cifar, or denoising steps for diffusion.")
}
TRAINING = STEPS | {
    "data": Flag("string", None, "For cifar: an official archive, its folder, or download."),
    "epochs": _count_flag(
        1000, "For cifar, with --data: train this long, and report the accuracy."
    ),
}
ONNX = {"onnx_models": Flag("list", None, "For onnx: .onnx files or hub names.", names)}


def parse_weights(
    text: str, suites: Sequence[str], model_suites: Sequence[str]
) -> tuple[tuple[str, str], ...]:
    """Parses `--weights` into (suite, source) pairs.

    The flag is either one source, or a list such as `gpt2=A,llama=B`. In a list, a bare `random`
    applies to every suite that is not named. `suites` are the chosen suites, and `model_suites` are
    all those that take the flag.
    """
    items = [item.strip().partition("=") for item in text.split(",") if item.strip()]
    if not any(has_value and name.isidentifier() for name, has_value, _ in items):
        chosen = [suite for suite in suites if suite in model_suites]
        if len(chosen) > 1 and text.lower() != "random":
            raise UsageError(f"--weights={text} cannot serve several suites; write gpt2=A,llama=B")
        return tuple((suite, _weights_source(text)) for suite in chosen)
    named: dict[str, str] = {}
    for name, has_value, source in items:
        if not has_value and name.lower() == "random":
            named = dict.fromkeys(model_suites, "random") | named
        elif name.lower() in model_suites and source:
            named[name.lower()] = _weights_source(source)
        else:
            raise UsageError(
                f"--weights: {name}{has_value}{source} is not SUITE=SOURCE for one of "
                f"{', '.join(model_suites)}"
            )
    return tuple(named.items())


def _weights_source(text: str) -> str:
    """Lowercases `random` and `random:SIZE`. A path or a hub name keeps its case."""
    kind, colon, shape = text.partition(":")
    if kind.lower() != "random":
        return text
    is_path = "/" in shape or shape.lower().endswith(".json") or os.path.exists(shape)
    return f"random{colon}{shape}" if is_path else text.lower()
