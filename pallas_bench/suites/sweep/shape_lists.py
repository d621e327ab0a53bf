"""The lists of matmul shapes that `--shapes` can name. A shape is (batch, m, n, k)."""

type Shape = tuple[int, ...]


def _layers(tokens: tuple[int, ...], *widths: tuple[int, int]) -> list[Shape]:
    return [(1, m, n, k) for m in tokens for n, k in widths]


def _resnet50() -> list[Shape]:
    """Returns one image's convolutions as matmuls: the stem, and each stage's 1x1, 3x3 and 1x1."""
    shapes: list[Shape] = [(1, 112 * 112, 64, 7 * 7 * 3)]
    for side, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        shapes += _layers(
            (side * side,), (width, 4 * width), (width, 9 * width), (4 * width, width)
        )
    return shapes


# (n, k) of the query-key-value, output, MLP up and MLP down projections.
GPT2 = ((2304, 768), (768, 768), (3072, 768), (768, 3072))
LLAMA_7B = ((12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008))
SHAPE_LISTS: dict[str, list[Shape]] = {
    "squares": [(1, size, size, size) for size in (128, 256, 512, 1024, 2048, 4096, 8192)],
    "gpt2": _layers((1024,), *GPT2, (50257, 768)),
    "llama_decode": _layers((1, 16), *LLAMA_7B),
    "llama_prefill": _layers((2048,), *LLAMA_7B),
    "resnet50": _resnet50(),
}
