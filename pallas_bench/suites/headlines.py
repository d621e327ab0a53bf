"""The rows that the project's goals rest on, with the most valuable first.

A run with `--budget` takes their cases first, and docs/performance.md has a line for each.
"""

from typing import NamedTuple

from pallas_bench.results.rows import Key


class Headline(NamedTuple):
    title: str
    suite: str
    case: str
    rate: str  # The figure to report: a field of the row, or a key of its `extra`.
    impl: str = "pallas"

    @property
    def key(self) -> Key:
        return Key(self.suite, self.case, self.impl)


def _int8(packed: bool, m: int, n: int) -> Headline:
    sizes = f"m={m},n={n},k=6144"
    title = f"bf16×int8{' packed' if packed else ''}, {m}×{n}×6144"
    rate = "tflops" if m > 64 else "gbps"
    if packed:
        return Headline(title, "matmul", f"bf16_i8_packed_matmul_{sizes}", rate)
    case = f"bf16_i8_matmul_{sizes},stages=4,tile_m={min(m, 128)}"
    return Headline(title, "matmul", case, rate, "pallas_auto")


_TF32_CASE = "f32_matmul_m=1024,n=1024,k=1024,stages=4,tile_m=64,tile_n=128"
_ATTENTION = "bf16_4x4096x4096x16x16x128_causal"
_WIDE_HEADS = "bf16_4x4096x4096x8x8x256_causal"
_FP8 = "f8_f8_blocks_deepseek_v3_out_m=4096"
TF32 = Headline("tf32, 1024³", "matmul", _TF32_CASE, "tflops", "pallas_auto")
KERNEL_HEADLINES = [
    _int8(True, 7040, 12160),
    _int8(True, 64, 12160),
    Headline("bf16, 8192³", "matmul", "bf16_matmul_m=8192,n=8192,k=8192", "tflops"),
    Headline("Causal attention, forward", "attention", f"forward_{_ATTENTION}", "tflops"),
    Headline("Full sum, 1 GiB", "reduction", "sum_bf16_32768x16384", "gbps"),
    Headline("Softmax, 1 GiB, 4,096 wide", "reduction", "softmax_bf16_131072x4096", "gbps"),
    TF32,
    _int8(False, 7040, 12160),
    _int8(False, 64, 12160),
    *(_int8(packed, m, 5760) for packed in (True, False) for m in (7040, 64)),
    Headline("bf16, 4096³", "matmul", "bf16_matmul_m=4096,n=4096,k=4096", "tflops"),
    Headline("Softmax, 1 GiB, 262,144 wide", "reduction", "softmax_bf16_2048x262144", "gbps"),
    Headline(
        "Cross entropy, 1 GiB, 50,257 wide", "reduction", "cross_entropy_bf16_10682x50257", "gbps"
    ),
    Headline("bf16×int4, 16×28672×4096", "quantized", "bf16_i4_llama3_8b_gate_up_m=16", "gbps"),
    Headline("FP8 with block scales, 4096×7168×16384", "quantized", _FP8, "tflops"),
    Headline("Grouped bf16, 8192×7168×2048/16", "moe", "bf16_deepseek_v3_down_m=8192", "tflops"),
    Headline("Gated bf16, 25600×1536×384", "gated", "bf16_short_k_m=25600", "tflops"),
    Headline("Gated bf16×int4, 16×14336×4096", "gated", "bf16_i4_llama3_8b_m=16", "gbps"),
    Headline("Causal attention, 8 heads of 256", "attention", f"forward_{_WIDE_HEADS}", "tflops"),
]
HEADLINES = [
    *KERNEL_HEADLINES,
    # Whole models come last, since each compiles for longer than all of the above.
    Headline("GPT-2 training", "gpt2", "train_gpt2", "tokens_per_s"),
    Headline("GPT-2 decoding", "gpt2", "decode_gpt2", "gbps"),
    Headline("CIFAR-10, 10 steps", "cifar", "train_bf16_batch=512,steps=10", "images_per_s"),
    Headline("Llama 7B decoding", "llama", "decode_llama-7b", "gbps"),
    Headline("Stable Diffusion, a UNet step", "diffusion", "random_sd1.4_unet_step", "tflops"),
]
_RANKS = {(headline.suite, headline.case): rank for rank, headline in enumerate(HEADLINES)}


def rank(suite: str, case: str) -> int:
    """Returns a case's position among the headlines. Every other case comes after them."""
    return _RANKS.get((suite, case), len(_RANKS))
