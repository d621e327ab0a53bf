"""Stable Diffusion 1.x in float16: one guided UNet step, and a whole image."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.case import Case, Impl, tree_bytes
from pallas_bench.errors import UsageError
from pallas_bench.options import Options
from pallas_bench.suites import flag, weights_for
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_models import flop_count
from pallas_models.diffusion import clip, stable_diffusion
from pallas_models.diffusion import weights as diffusion_weights
from pallas_models.diffusion.layers import DTYPE
from pallas_models.diffusion.stable_diffusion import Pipeline, Weights
from pallas_models.ops import CUDNN, PALLAS, XLA

PROMPT = "a lighthouse on a cliff at dawn"
STEPS = 20
TIMESTEP = 501
STEP_TOLERANCE = 0.01
# Later steps build on each step's rounding, and a trained model may move an edge because of it.
RANDOM_IMAGE_TOLERANCE, TRAINED_IMAGE_TOLERANCE = 0.02, 0.1
RANDOM = {"random": stable_diffusion.SD_1_4, "random:tiny": stable_diffusion.TINY}


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    pipeline: Pipeline
    label: str
    source: str
    weights: Callable[[], Weights]  # Made once in a worker, and shared by its rows.
    tokenize: Callable[[str], list[int]]


def cases(options: Options) -> list[Case]:
    source = weights_for(options, "diffusion") or "random"
    stand_in = _step_case(_random(stable_diffusion.ONE_LEVEL, "one_level", options.seed))
    if source.partition(":")[0] != "random":
        model = _pretrained(source)
    elif source in RANDOM:
        model = _random(RANDOM[source], source.partition(":")[2] or "sd1.4", options.seed)
    else:
        raise UsageError(f"--weights={source}: diffusion has {' and '.join(RANDOM)}")
    step, image = _step_case(model), _image_case(model, options)
    if source == "random":
        tiny = _random(stable_diffusion.TINY, "tiny", options.seed)
        step = dataclasses.replace(step, on_cpu=_step_case(tiny))
        image = dataclasses.replace(image, on_cpu=_image_case(tiny, options))
    return [dataclasses.replace(step, stand_in=stand_in), image]


def _random(pipeline: Pipeline, size: str, seed: int) -> Model:
    def tokenize(text: str) -> list[int]:
        """Uses the text's bytes as its tokens, since random weights have no vocabulary."""
        length = pipeline.text_encoder.max_position_embeddings
        return list(text.encode()[:length].ljust(length))

    weights = functools.partial(diffusion_weights.random_weights, pipeline, seed % 2**32)
    return Model(pipeline, f"random_{size}", "random", functools.cache(weights), tokenize)


def _pretrained(source: str) -> Model:
    folder = diffusion_weights.find(source)
    pipeline = diffusion_weights.read_pipeline(folder)
    weights = functools.cache(functools.partial(diffusion_weights.read_weights, folder, pipeline))
    tokenize = clip.tokenizer(folder / "tokenizer", pipeline.text_encoder)
    return Model(pipeline, "checkpoint", source, weights, tokenize)


def _step_case(model: Model) -> Case:
    pipeline, config = model.pipeline, model.pipeline.text_encoder
    text = jax.ShapeDtypeStruct((2, config.max_position_embeddings, config.hidden_size), DTYPE)
    timestep = jax.ShapeDtypeStruct((), jnp.int32)
    specs = [{"unet": pipeline.shapes["unet"]}, _latents(pipeline), timestep, text]

    def make_inputs(seed: int) -> list[Any]:
        rng = np.random.default_rng(seed)
        latents = rng.standard_normal(pipeline.latent_shape, np.float32)
        context = rng.standard_normal(text.shape).astype(DTYPE)
        return [{"unet": model.weights()["unet"]}, latents, np.int32(TIMESTEP), context]

    def expected(
        _: object, weights: Weights, latents: jax.Array, timestep: jax.Array, context: jax.Array
    ) -> jax.Array:
        return in_float32(step, weights, latents, timestep, context.astype(jnp.float32))

    step = pipeline.predict_noise
    return _case(
        "unet_step",
        model,
        step,
        specs,
        make_inputs=make_inputs,
        expected=expected,
        tolerance=STEP_TOLERANCE,
        counts={"steps": 1},
        bytes=tree_bytes(specs),
    )


def _image_case(model: Model, options: Options) -> Case:
    pipeline, steps = model.pipeline, flag(options, "steps") or STEPS
    if steps >= (limit := pipeline.scheduler.num_train_timesteps):
        raise UsageError(f"--steps={steps}: diffusion takes at most {limit - 1}")
    prompt = PROMPT if flag(options, "prompt") is None else flag(options, "prompt")
    ids = np.array([model.tokenize(""), model.tokenize(prompt)], np.int32)

    def make_inputs(_: int) -> list[Any]:
        # One seed for every row, so that they all draw the same picture.
        rng = np.random.default_rng(options.seed % 2**32)
        return [model.weights(), rng.standard_normal(pipeline.latent_shape, np.float32), ids]

    def expected(_: object, weights: Weights, latents: jax.Array, ids: jax.Array) -> jax.Array:
        """Denoises a step at a time, to reuse the program that the UNet case has compiled."""
        text, unet = in_float32(pipeline.encode, weights, ids), {"unet": weights["unet"]}
        for timestep, before, after in zip(*pipeline.scheduler.steps(steps), strict=True):
            noise = in_float32(pipeline.predict_noise, unet, latents, timestep, text)
            latents = stable_diffusion.ddim_step(latents, noise, before, after)
        return in_float32(pipeline.decode, weights, latents)

    return _case(
        f"image_{steps}_steps",
        model,
        lambda ops, *inputs: pipeline.generate(ops, steps, *inputs),
        [pipeline.shapes, _latents(pipeline), jax.ShapeDtypeStruct(ids.shape, ids.dtype)],
        draws=True,
        make_inputs=make_inputs,
        expected=expected,
        tolerance=RANDOM_IMAGE_TOLERANCE if model.source == "random" else TRAINED_IMAGE_TOLERANCE,
        counts={"images": 1},
        bytes=tree_bytes(pipeline.shapes) + (steps - 1) * tree_bytes(pipeline.shapes["unet"]),
        slowest_call=10,
    )


def _case(
    name: str,
    model: Model,
    fn: Callable[..., jax.Array],
    specs: list[Any],
    draws: bool = False,
    **fields: Any,
) -> Case:
    """Returns the case of `fn(ops, *inputs)`. With `draws`, its rows also save the image."""
    flops, pallas_flops = map(int, flop_count.count(fn, *specs))
    name, size = f"{model.label}_{name}", model.pipeline.image_size

    def picture(image: jax.Array, *_: object) -> dict[str, Any]:
        if not draws:
            return {}
        return {"image": np.rint(255 * np.nan_to_num(np.asarray(image))).astype(np.uint8)}

    pallas = Impl(
        "pallas",
        functools.partial(fn, PALLAS),
        # Without a card, a whole image would compile the UNet's kernels a second time.
        platform="gpu" if draws else None,
        interpret=not draws and INTERPRETS_REGISTER_OPERANDS,
        describe=lambda *args: picture(*args) | {"pallas_share": pallas_flops / flops},
        note=f"in {name}, our kernels do {pallas_flops / flops:.1%} of the FLOPs and XLA the rest",
    )
    note = "XLA, with cuDNN's attention wherever the pallas row has ours"
    cudnn = Impl("xla_cudnn", functools.partial(fn, CUDNN), platform="cuda", note=note)
    return Case(
        name,
        specs,
        [Impl("xla", functools.partial(fn, XLA), describe=picture), pallas, cudnn],
        flops=flops,
        precision="f16",
        clock="wall_sync",
        shape=f"{model.label}_{size}x{size}",
        extra={"weights": model.source},
        **fields,
    )


# The reference's speed does not matter, and tuning its convolutions would outlast the case.
@jax.jit(static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def in_float32(method: Callable[..., jax.Array], *inputs: Any) -> jax.Array:
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == DTYPE else x, inputs)
    with jax.default_matmul_precision("highest"):
        return method(XLA, *wide)


def _latents(pipeline: Pipeline) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(pipeline.latent_shape, jnp.float32)
