"""Judges an output against a reference in higher precision."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.case import BASELINE, Case, Impl, footprint, impl_named
from pallas_bench.measure import lines, rounding, tolerances
from pallas_bench.measure.lines import Array

TILE = (8, 32)
TILE_ALLOWANCE = 4  # One tile's error scatters more than the whole output's.
FLOAT64_FLOPS, FLOAT64_BYTES = 2**31, 2**26

# Takes a tolerance, and returns the reference's rounding error in each array of its output.
type RoundingErrors = Callable[[float], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Verdict:
    rel_error: float | None
    problem: str | None = None
    doubt: str | None = None  # Why passing proves nothing.
    # Only some values were judged, and zeros would pass for them, though not for the whole array.
    blind_sample: bool = False


def expected_output(case: Case, result: Any, inputs: Sequence[Any]) -> Any:
    if not case.expected:
        return reference_output(case, inputs)
    with jax.default_matmul_precision("highest"):
        return jax.tree.map(jnp.asarray, case.expected(result, *inputs))


def reference_output(case: Case, inputs: Sequence[Any]) -> Any:
    """Computes the reference in float64, or for a large case in float32 at full precision."""
    with _reference(case) as reference:
        return jax.block_until_ready(reference(*inputs))


def rounding_errors(case: Case, inputs: Sequence[Any], tolerance: float) -> list[np.ndarray]:
    """Returns how far each reference value moves if the terms of its sums are `tolerance` off."""
    with _reference(case) as reference:
        return rounding.errors(reference, inputs, tolerance)


@contextlib.contextmanager
def _reference(case: Case) -> Iterator[Callable[..., Any]]:
    reference = case.reference or impl_named(case, BASELINE).fn
    small = case.flops <= FLOAT64_FLOPS and footprint(case) <= FLOAT64_BYTES
    kept = 64 if jax.config.jax_enable_x64 else 32  # With x64, a row's outputs may be as wide.
    bits = 64 if small else kept
    with jax.enable_x64(bits == 64), jax.default_matmul_precision("highest"):
        yield functools.partial(_widened, reference, bits, kept)


@jax.jit(static_argnums=(0, 1, 2))
def _widened(reference: Callable[..., Any], bits: int, kept: int, *inputs: Any) -> Any:
    """Calls `reference` on floats of `bits` bits, and returns floats of `kept` bits."""

    def cast(tree: Any, bits: int) -> Any:
        return jax.tree.map(lambda x: x.astype(_working_type(bits, x)) if _inexact(x) else x, tree)

    return cast(jax.tree.map(_array, reference(*cast(inputs, bits))), kept)


def held_to(case: Case, impl: Impl) -> Case:
    """Returns the case with the tolerance that applies to this implementation."""
    return case if impl.tolerance is None else dataclasses.replace(case, tolerance=impl.tolerance)


def judge(
    case: Case,
    output: Any,
    expected: Any,
    masks: Sequence[np.ndarray] | None = None,
    rounding: RoundingErrors | None = None,
) -> Verdict:
    """Compares each array of `output` with that of `expected`, and returns the worst verdict.

    Args:
      masks: For each array, the values to judge. By default, all of them are judged.
      rounding: Lets each row and column be judged on its own scale. Without it, none is held to
        a smaller scale than the typical one.
    """
    outputs, references = jax.tree.leaves_with_path(output), jax.tree.leaves_with_path(expected)
    if len(outputs) != len(references) or not outputs:
        return Verdict(None, f"it returns {len(outputs)} arrays, the reference {len(references)}")
    verdicts, limits = [], tolerances.of_outputs(case, expected)
    for index, ((path, got), (theirs, want)) in enumerate(zip(outputs, references, strict=True)):
        if _keys(path) != _keys(theirs):
            return Verdict(None, f"it returns {_name(path)} in place of {_name(theirs)}")
        pair = _Pair(_name(path), _array(got), _array(want))
        if pair.got.shape != pair.want.shape:
            shapes = f"{pair.got.shape}, the reference's {pair.want.shape}"
            verdicts.append(Verdict(None, f"the shape of {pair.name} is {shapes}"))
            continue
        mask, limit = masks[index] if masks else None, limits[index]
        if pair.got.dtype != jax.dtypes.float0 and (pair.got.size if mask is None else mask.any()):
            error = functools.partial(_one_of, rounding, limit, index) if rounding else None
            verdicts.append(pair.judge(limit, case.scale, mask, error))
    if not verdicts:
        return Verdict(0.0, doubt="its outputs are empty")
    worst = max(verdicts, key=lambda one: (bool(one.problem), one.rel_error or 0))
    # One output that is rightly zero, such as a gradient, casts no doubt on the check.
    doubt = next((one.doubt for one in verdicts if one.doubt and one.rel_error is None), None)
    if not doubt and all(one.doubt for one in verdicts):
        doubt = verdicts[0].doubt
    blind_sample = any(one.blind_sample for one in verdicts)
    return dataclasses.replace(worst, doubt=doubt, blind_sample=blind_sample)


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"output{jax.tree_util.keystr(tuple(path))}"


def _keys(path: jax.tree_util.KeyPath) -> list[object]:
    """Returns the dict keys in a path. These must match, but a list may stand for a tuple."""
    return [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]


def _one_of(rounding: RoundingErrors, tolerance: float, index: int) -> np.ndarray:
    return rounding(tolerance)[index]


@dataclasses.dataclass(frozen=True)
class _Pair:
    """One array of an output, and the same array of the reference."""

    name: str
    got: Array
    want: Array

    def judge(
        self,
        tolerance: float,
        scale: float,
        mask: np.ndarray | None,
        rounding_error: Callable[[], np.ndarray] | None,
    ) -> Verdict:
        whole = picked = self.got, self.want
        if mask is not None:
            # The whole error is taken over the picked values alone, so that it is not diluted.
            # The tiles are judged in place, with the other values set to the reference's.
            got, want = np.asarray(self.got), np.asarray(self.want)
            whole = np.where(mask, got, want.astype(got.dtype)), want
            picked = got[mask], want[mask]
        with jax.enable_x64(_bits(self.want) == 64 or not _inexact(self.got)):
            found = jax.device_get(_errors(*whole, scale))
            judged = found if mask is None else jax.device_get(_errors(*picked, scale))
        error = judged["error"]
        if count := found["not_finite"]:
            what = f"{count:,} of {self.got.size:,} values differ by NaN or infinity"
            return Verdict(None, f"{what}; {self._worst(whole[0])}")
        if not error <= tolerance:
            what = f"relative error {error:.2g} is over {tolerance:.2g}; {self._worst(whole[0])}"
            return Verdict(float(error) if math.isfinite(error) else None, what)
        if not found["tile_error"] <= TILE_ALLOWANCE * tolerance:
            row, column = (int(i) * size for i, size in zip(found["tile"], TILE, strict=True))
            what = f"the tile at row {row}, column {column} has relative error"
            within = np.s_[row : row + TILE[0], column : column + TILE[1]]
            problem = f"{what} {found['tile_error']:.2g}; {self._worst(whole[0], within)}"
            return Verdict(float(error), problem)
        if error and _inexact(self.got):
            line = lines.worst(self.got, self.want, tolerance, scale, mask, rounding_error)
            if line:
                return Verdict(float(error), self._describe(line, whole[0]))
        if not found["finite"]:
            return Verdict(None, doubt=f"the reference's {self.name} is all NaN or infinity")
        if found["error_of_zeros"] <= tolerance:
            return Verdict(float(error), doubt=f"an {self.name} of zeros would pass too")
        return Verdict(float(error), blind_sample=bool(judged["error_of_zeros"] <= tolerance))

    def _describe(self, line: lines.BadLine, got: Array) -> str:
        within = np.s_[:, line.number] if line.axis else np.s_[line.number]
        what = f"{'column' if line.axis else 'row'} {line.number}"
        error = f"has relative error {line.error:.2g}" if line.error < math.inf else "should be 0"
        return f"{what}, judged on its own scale, {error}; {self._worst(got, within)}"

    def _worst(self, got: Array, within: Any = np.s_[:]) -> str:
        """Names the value that is furthest off, among those `within` the array as a matrix."""
        got, want = np.asarray(got), np.asarray(self.want)
        places = np.arange(want.size).reshape(-1, want.shape[-1] if want.ndim else 1)[within]
        kind = _working_type(64, got, want)
        ours, theirs = (x.ravel()[places.ravel()].astype(kind) for x in (got, want))
        with np.errstate(all="ignore"):
            distance = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
        distance[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0
        if not _inexact(want):  # float64 cannot tell large integers apart.
            distance += (got != want).ravel()[places.ravel()]
        index = tuple(map(int, np.unravel_index(places.flat[distance.argmax()], want.shape)))
        pair = (x[index].item() for x in (got, want))
        found, right = (str(x) if isinstance(x, int) else f"{x:.9g}" for x in pair)
        return f"the worst is {self.name} at {index}: {found}, where the reference has {right}"


@jax.jit
def _errors(output: jax.Array, expected: jax.Array, least_scale: float) -> dict[str, Any]:
    """Returns the whole error, the worst tile's, and the count of wrong NaNs and infinities."""
    shape = (-1, expected.shape[-1] if expected.ndim else 1)
    kind = _working_type(_bits(expected) if _inexact(expected) else 32, output, expected)
    got, want = (x.reshape(shape).astype(kind) for x in (output, expected))
    same = (got == want) | (jnp.isnan(got) & jnp.isnan(want))
    finite = jnp.isfinite(got) & jnp.isfinite(want)
    difference, size = (jnp.where(finite, jnp.abs(x), 0) for x in (got - want, want))
    if not (_inexact(output) or _inexact(expected)):  # float32 cannot tell large integers apart.
        same &= (output.astype("int64") == expected.astype("int64")).reshape(shape)
        difference = jnp.where(same, 0, jnp.maximum(difference, 1))
    unit = size.max(initial=1e-30).clip(min=least_scale)  # Keeps squares finite.

    def tile_sums(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -size % tile) for size, tile in zip(x.shape, TILE, strict=True)])
        return x.reshape(-1, TILE[0], x.shape[1] // TILE[1], TILE[1]).sum(axis=(1, 3))

    errors, energies = tile_sums((difference / unit) ** 2), tile_sums((size / unit) ** 2)
    count = float(size.size)
    mean_energy = jnp.maximum(energies.sum() / count, jnp.maximum((least_scale / unit) ** 2, 1e-30))
    tiles = errors / jnp.maximum(energies, mean_energy * tile_sums(jnp.ones_like(size)))
    return {
        "not_finite": (~finite & ~same).sum(),
        "finite": finite.any(),
        "error": jnp.sqrt(errors.sum() / count / mean_energy),
        "error_of_zeros": jnp.sqrt(energies.sum() / count / mean_energy),
        "tile_error": jnp.sqrt(tiles.max()),
        "tile": jnp.unravel_index(tiles.argmax(), tiles.shape),
    }


def _array(x: Any) -> Array:
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _inexact(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _bits(x: Array) -> int:
    """Returns the width of one real number of the array, which is half of a complex one."""
    return 8 * x.dtype.itemsize // (2 if jnp.iscomplexobj(x) else 1)


def _working_type(bits: int, *arrays: Array) -> str:
    """Returns the type to compute in: at least 32 bits wide, and complex if any array is."""
    bits = max(bits, 32)
    return f"complex{2 * bits}" if any(map(jnp.iscomplexobj, arrays)) else f"float{bits}"
