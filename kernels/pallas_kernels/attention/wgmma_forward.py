"""Attention's forward kernel on Hopper, with the schedule of FlashAttention-3.

For each head it computes `S = Q @ K.T`, `P = softmax(scale * S)` and `O = P @ V`. It takes the keys
one tile at a time, so S and P never leave registers.

Blocks. The grid is persistent: each SM keeps one block, which takes one work tile after another.
A work tile is `tile_q` queries of one head, and a step applies `tile_kv` keys to them.
Blocks share no atomic counter, because `scheduler.py` deals out the tiles at compile time. If all
cost the same, each block takes every Nth. Otherwise it follows a list that balances the load.

Warps. A block has one producer warpgroup, which only issues TMA loads, and one to three consumer
warpgroups. Each consumer owns 64 of the queries, and keeps their O and softmax state in registers.

Pipelines. Q, K and V each pass through a ring of stages in shared memory, with two mbarriers for
each stage. TMA signals "full" when a tile has landed, and the consumers `wait` on that. They
`release` the stage by arriving on "empty", which the producer awaits before it loads there again.
The rings run on from one work tile to the next, so the next tile's loads overlap this one's store.

Softmax. A consumer keeps each row's largest score so far, and P is `exp(scale * S - maximum)`. When
a new tile raises the maximum, O and the row's sum of P are rescaled to match. O is divided by that
sum only at the end.

Overlap within a consumer. `wgmma` is asynchronous, and the second matmul runs one step behind the
first, so the tensor cores have work while the consumer computes the softmax. With K[i] and V[i] as
the tiles of step i:

    step 0    wait for Q and K[0]
              issue S = Q @ K[0].T, wait for S, release K[0]
              P = softmax(S), wait for V[0]
    step i    wait for K[i]
              issue S = Q @ K[i].T
              issue O += P @ V[i - 1]
              wait for S, release K[i]
              next P = softmax(S), wait for V[i]      <- while O += P @ V[i - 1] runs
              wait for O, release V[i - 1]
              rescale O to the new row maxima
    finally   release Q
              issue O += P @ V[last], wait for O, release V[last]
              divide O by the row sums, and store it

Overlap between consumers (`pingpong`). A ring of mbarriers makes the consumers take turns to issue
a step's two matmuls. A turn ends once they are issued, so one consumer's softmax runs under the
matmuls of the next. The lone matmuls at the start and the end of a work tile take no turn.

Masks. A work tile skips the key tiles that none of its queries sees. Those that a mask's edge
crosses come first, in step 0 and then in a loop of their own, so the loop over the others holds no
masking code. A causal call therefore starts at the diagonal, and goes back to the first key.

Bias. Each step's part of a bias passes through one more pipeline, which `wgmma_bias.py` describes.
It is added to the scaled S before the mask and the softmax.

Soft cap and sinks. A cap replaces S by a tanh before any bias is added, as `soft_cap.py` describes.
A sink joins its rows' sums after the last step.

Store. Each consumer rounds its O into a buffer of its own in shared memory, and TMA writes it out,
dropping any rows past the end of the array. The consumer waits for that copy only when it needs the
buffer again, or exits. If the buffer is narrower than the head, the columns leave in parts.

Options. With `multicast`, the two blocks of a cluster take neighbouring queries and share each load
of K and V, so a stage is empty only once both have released it. When decoding, the query heads that
share keys are folded into the rows of one head, and `splits` work tiles each take a part of the
keys. XLA then merges their results.

Reading Pallas. This Python runs once, to trace the kernel, so a Python `if` chooses at compile
time. `pl.when`, `pl.loop` and `lax.fori_loop` become branches and loops on the card. The code
describes a whole warpgroup: an array is spread over its registers, a `Ref` points to global memory,
shared memory or an accumulator, and `ref.at[pl.ds(start, size)]` is a slice of that memory.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import decoding, masks, registers, soft_cap, wgmma_bias, wgmma_tiles
from pallas_kernels.attention.bias import Bias
from pallas_kernels.attention.masks import Mask, MaskTables, TileLoop
from pallas_kernels.attention.problem import Operands
from pallas_kernels.attention.scheduler import WorkTile
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp, Softmax, load_row_sinks
from pallas_kernels.attention.wgmma_bias import BiasPipeline
from pallas_kernels.attention.wgmma_plan import Plan
from pallas_kernels.attention.wgmma_tiles import Consumer, SmemTile
from pallas_kernels.hopper import warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M, OrderBarrier, Pipeline
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER

type Pair = tuple[jax.Array, jax.Array]


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(
    plan: Plan, scale: float, with_lse: bool, operands: Operands
) -> tuple[jax.Array, LogSumExp | None]:
    """Returns the output and, if `with_lse`, each query's log-sum-exp for the backward pass."""
    kernel = functools.partial(_launch, plan, scale)
    return decoding.run_forward(kernel, plan.problem, plan.splits, with_lse, operands)


def _launch(
    plan: Plan, scale: float, with_lse: bool, operands: Operands
) -> tuple[jax.Array, LogSumExp | None]:
    """Declares the kernel's arrays, shared memory and barriers, and runs a `_Block` on each SM.

    q and the output are (batch, rows, heads, head size), or (batch, heads, rows, head size) when
    decoding. In both results, each of the `splits` has its own entry along the batch axis.
    """
    problem, consumers = plan.problem, plan.consumers
    batch, heads = problem.batch * plan.splits, problem.folded_heads
    rows, _ = plan.tiling.shape  # This is the shape of one head's whole S.
    middle_axes = (heads, rows) if problem.decoding else (rows, heads)
    out = jax.ShapeDtypeStruct((batch, *middle_axes, problem.value_size), plan.out_dtype)
    lse = jax.ShapeDtypeStruct((batch, heads, round_up(rows, WGMMA_M)), jnp.float32)

    smem_tiles = functools.partial(wgmma_tiles.smem_tiles, problem, plan.card.arch, rows)
    q_stages = smem_tiles(count=plan.query_stages, rows=plan.tile_q)
    k_stages = smem_tiles(count=plan.stages, rows=plan.tile_kv)
    v_stages = smem_tiles(count=plan.stages, rows=plan.tile_kv, columns=problem.value_size)
    bias = wgmma_bias.prepare(operands.bias, plan.tiling)
    results = wgmma_tiles.launch(
        "pallas_attention_decode" if problem.decoding else "pallas_attention",
        functools.partial(_Block, plan=plan, scale=scale),
        scheduler=plan.scheduler,
        consumers=consumers,
        inputs={
            "q_gmem": operands.q,
            "k_gmem": operands.k,
            "v_gmem": operands.v,
            "bias_gmem": bias,
            "sinks_gmem": operands.sinks,
            "mask_tables": masks.make_tables(plan.tiling, operands.masks),
        },
        outputs={
            "out_gmem": out,
            "lse_gmem": lse if with_lse else None,
            "lse_shift_gmem": lse if with_lse and problem.biased else None,
        },
        scratch={
            "q_pipeline": Pipeline.of([q_stages], consumers),
            "k_pipeline": Pipeline.of([k_stages], consumers, plan.multicast),
            "v_pipeline": Pipeline.of([v_stages], consumers, plan.multicast),
            "bias_pipeline": BiasPipeline.of(
                bias, plan.tiling, plan.card.arch, plan.bias_stages, consumers
            ),
            "out_smem": smem_tiles(
                count=consumers, rows=WGMMA_M, columns=plan.out_columns, dtype=plan.out_dtype
            ),
            "pingpong": OrderBarrier.among(consumers) if plan.pingpong else None,
            "values_zeroed": plgpu.Barrier(num_arrivals=consumers) if problem.cached else None,
        },
    )
    saved = LogSumExp(results["lse_gmem"], results["lse_shift_gmem"]) if with_lse else None
    return results["out_gmem"], saved


class _Work(NamedTuple):
    """Where a work tile lies, and which keys it visits."""

    batch: jax.Array
    head: jax.Array
    split: jax.Array  # Which part of the keys it takes. This is 0 unless the plan has `splits`.
    first_row: jax.Array  # The block's first query.
    mask: Mask
    loop: TileLoop  # How many steps it takes, how many are masked, and each step's key tile.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Block:
    """One block's refs, and what its producer and its consumers do with each work tile.

    `wgmma_tiles.launch` branches on the warpgroup, and moves registers from the producer to the
    consumers with `setmaxnreg`. Each warpgroup then loops over the block's work tiles on its own,
    and calls `produce` or `consume` for each.

    A pipeline's methods take the number of tiles that have passed through it before, which gives
    the stage. That is `tile.tiles_done` for Q, and `tile.steps_done + step` for K and V. `produce`
    and `consume` return their number of steps, which the scheduler adds to `steps_done`. `read`
    neither waits nor loads: it returns a list with the stage's one `SmemTile`.

    An `SmemTile` is itself a list of buffers that hold a tile's columns side by side. There is just
    one, unless a length that is not a multiple of 8 makes TMA copy one swizzle line at a time.
    """

    plan: Plan
    scale: float
    consumer: Consumer  # The warpgroup that is running.
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    bias_gmem: Bias[Ref] | None
    sinks_gmem: Ref | None
    mask_tables: MaskTables[Ref]  # Any sequence lengths, segment ids and lists of key tiles.
    out_gmem: Ref
    lse_gmem: Ref | None
    lse_shift_gmem: Ref | None
    q_pipeline: Pipeline
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    bias_pipeline: BiasPipeline | None
    out_smem: SmemTile
    pingpong: OrderBarrier | None
    values_zeroed: Ref | None  # The barrier of `_MainLoop._zero_stale_values`.

    def produce(self, tile: WorkTile) -> jax.Array:
        """Loads Q, and then K[0], K[1], V[0], K[2], V[1] and so on, as the consumers need them."""
        plan, problem = self.plan, self.plan.problem
        work = self._locate(tile)
        kv_head = divide(work.head, problem.folded_heads // problem.kv_heads)[0]

        def load(
            pipeline: Pipeline, gmem: Ref, offset: int, step: jax.Array | int, key_tile: jax.Array
        ) -> None:
            keys = pl.ds(key_tile * plan.tile_kv, plan.tile_kv)
            pipeline.produce(tile.steps_done + step, gmem.at[work.batch, keys, offset + kv_head])

        def load_bias(step: jax.Array | int, key_tile: jax.Array) -> None:
            if self.bias_pipeline and self.bias_gmem:
                place = work.mask, work.first_row, key_tile
                self.bias_pipeline.produce(tile.steps_done + step, self.bias_gmem, *place)

        # The offsets are 0 unless the heads of q, k and v are packed in one array.
        k_offset, v_offset = problem.kv_head_offsets
        load_k = functools.partial(load, self.k_pipeline, self.k_gmem, k_offset)
        load_v = functools.partial(load, self.v_pipeline, self.v_gmem, v_offset)

        def one_step(step: jax.Array, key_tiles: Pair) -> Pair:
            previous, current = key_tiles
            following = work.loop.tile_after(step)
            load_k(step, current)
            load_v(step - 1, previous)
            load_bias(step, current)
            return current, following

        first, second = work.loop.tile_at(0), work.loop.tile_after(0)
        rows = pl.ds(work.first_row, plan.tile_q)
        q_source = self._rows_of_head(self.q_gmem, work.batch, work.head, rows)
        self.q_pipeline.produce(tile.tiles_done, q_source)
        load_k(0, first)
        load_bias(0, first)
        last, _ = lax.fori_loop(jnp.int32(1), work.loop.steps, one_step, (first, second))
        load_v(work.loop.steps - 1, last)
        return work.loop.steps

    def consume(self, tile: WorkTile) -> jax.Array:
        """Computes the output of this consumer's 64 queries, and stores it."""
        work = self._locate(tile)
        first_row = work.first_row + self.consumer.index * WGMMA_M
        (q_smem,) = self.q_pipeline.read(tile.tiles_done)
        out, softmax = _MainLoop(self, tile, work, first_row, q_smem).run()

        sinks = load_row_sinks(
            self.sinks_gmem,
            work.batch,
            work.head,
            work.split,
            first_row=first_row,
            rows=WGMMA_M,
            rows_per_query=self.plan.problem.rows_per_query,
        )
        # Padding queries get an inverse of 0, and so an output of 0.
        real_queries = work.mask.real_queries(first_row)
        inverse_sum, lse = softmax.finish(real_queries, self.plan.problem.biased, sinks)
        out_batch = work.batch * self.plan.splits + work.split
        target = self._rows_of_head(self.out_gmem, out_batch, work.head, pl.ds(first_row, WGMMA_M))
        out *= registers.broadcast_per_row(inverse_sum, out)
        staging = self.consumer.own_tile(self.out_smem, self.counter_if_large(tile.tiles_done))
        wgmma_tiles.store([out], via=[staging], to=[target])
        for gmem, vector in ((self.lse_gmem, lse.log2), (self.lse_shift_gmem, lse.shift)):
            if gmem is not None and vector is not None:
                wgmma_tiles.store_per_row(gmem.at[out_batch, work.head], first_row, vector)
        return work.loop.steps

    @property
    def logit_scale(self) -> float:
        return soft_cap.logit_scale(self.plan.problem, self.scale)

    def counter_if_large(self, loop_counter: jax.Array) -> jax.Array | None:
        """Returns the counter if the head is so large that no register can keep an address."""
        return loop_counter if self.plan.problem.larger_head_size > 128 else None

    def _locate(self, tile: WorkTile) -> _Work:
        """Turns the scheduler's indices into a `_Work`. Every warpgroup does this for itself."""
        plan = self.plan
        batch_and_head, split = divide(tile.flat_head, plan.splits)  # `divide` is `divmod`.
        sizes = plan.problem.batch, plan.problem.folded_heads
        batch, head = wgmma_bias.batch_and_head(batch_and_head, *sizes, self.bias_gmem)
        mask = Mask.of(plan.tiling, self.mask_tables, batch, head)
        first_row = plan.tiling.first_row(tile.rank)  # Rank 0 is the head's last queries.
        loop = mask.tile_loop(first_row, last_tile_first=plan.window_can_start_in_stale_tile)
        if plan.multicast:  # Both blocks of the cluster visit the same keys.
            first_row += lax.axis_index(CLUSTER) * plan.tile_q
        if plan.splits > 1:
            loop = loop.split(split, plan.splits)
        if plan.splits > 1 or plan.problem.has_extra_masks:
            mask, loop = _with_at_least_one_step(mask, loop, plan.splits > 1)
        return _Work(batch, head, split, first_row, mask, loop)

    def _rows_of_head(self, gmem: Ref, batch: jax.Array, head: jax.Array, rows: pl.Slice) -> Ref:
        if self.plan.problem.decoding:
            return gmem.at[batch, head, rows]
        return gmem.at[batch, rows, head]


class _Lookahead(NamedTuple):
    """What a masked step needs of a dense mask. Loading it in the step before hides the latency."""

    key_tile: jax.Array
    words: list[jax.Array]
    following_tile: jax.Array


class _State(NamedTuple):
    """What a consumer carries in registers from one step to the next."""

    softmax: Softmax  # Each row's running maximum and sum.
    probs: jax.Array  # P of the step before, in 16 bits. `P @ V` is not in `out` yet.
    out: jax.Array  # O, in float32. It has not been divided by the row sums.
    lookahead: _Lookahead | None  # Only with a dense mask, and only until the unmasked steps.


@dataclasses.dataclass(frozen=True)
class _MainLoop:
    """One consumer's steps over the keys of one work tile.

    Pallas lets `wgmma` write only to accumulators, which live for the length of one function.
    `with_accumulators(function, *widths)` calls it with a new one of 64 rows for each width.
    `result(acc)` waits for the `wgmma`s and reads the accumulator as an array. O therefore passes
    between steps as an array. `resume(acc, O)` starts an accumulator from it, and returns a
    function that does the same as `result`.
    """

    block: _Block
    tile: WorkTile
    work: _Work
    first_row: jax.Array  # This consumer's first query.
    q_smem: SmemTile  # All of the block's rows of Q.

    def run(self) -> tuple[jax.Array, Softmax]:
        """Returns O, not yet divided by the row sums, and the softmax that holds those sums."""
        plan, loop = self.block.plan, self.work.loop
        state = warp_specialized.with_accumulators(self._first_step, plan.tile_kv)
        if self.block.values_zeroed is not None:  # The call has `kv_length`.
            self._zero_stale_values(self.block.values_zeroed)

        first_unmasked = jnp.int32(1)
        if plan.masks_later_steps:
            first_unmasked = jnp.maximum(loop.masked_steps, 1)
            state = self._steps(jnp.int32(1), first_unmasked, state, masked=True)
        state = state._replace(lookahead=None)
        state = self._steps(first_unmasked, loop.steps, state, masked=False)
        self.block.q_pipeline.release(self.tile.tiles_done)

        last_matmul = functools.partial(self._last_matmul, state)
        out = warp_specialized.with_accumulators(last_matmul, plan.problem.value_size)
        return out, state.softmax

    def _first_step(self, scores_acc: Ref) -> _State:
        """Computes S and P for the first key tile. There is no `P @ V` to overlap them with yet."""
        block, plan = self.block, self.block.plan
        lookahead = self._look_ahead(0, self.work.loop.tile_at(0)) if plan.problem.masked else None
        block.q_pipeline.wait(self.tile.tiles_done)
        block.k_pipeline.wait(self.tile.steps_done)
        self._issue_scores(0, scores_acc)
        scores = warp_specialized.result(scores_acc)
        scores, lookahead = self._bias_and_mask(0, scores, plan.masks_first_step, lookahead)
        softmax, probs, _ = self._softmax(0, Softmax.empty(WGMMA_M), scores)
        probs = warp_specialized.rounded(probs, plan.problem.dtype)
        return _State(softmax, probs, registers.zeros(WGMMA_M, plan.problem.value_size), lookahead)

    def _steps(self, start: jax.Array, stop: jax.Array, state: _State, masked: bool) -> _State:
        """Runs `_step` in a loop, with new accumulators for S and O in each step."""
        plan = self.block.plan

        def body(step: jax.Array, state: _State) -> _State:
            one_step = functools.partial(self._step, step, state, masked)
            widths = plan.tile_kv, plan.problem.value_size
            return warp_specialized.with_accumulators(one_step, *widths)

        return lax.fori_loop(start, stop, body, state)

    def _step(
        self, step: jax.Array, state: _State, masked: bool, scores_acc: Ref, out_acc: Ref
    ) -> _State:
        """Computes this step's S and P, and under that softmax the previous step's `P @ V`."""
        block = self.block
        item = self.tile.steps_done + step
        wait_for_out = block.consumer.resume(out_acc, state.out)
        block.k_pipeline.wait(item)
        with self._turn_on_tensor_cores():
            self._issue_scores(step, scores_acc)
            wgmma_tiles.issue_matmul_add(out_acc, state.probs, *block.v_pipeline.read(item - 1))

        # Wait only for S. `P @ V` is one `wgmma` group for each of V's buffers.
        pv_groups = len(block.v_pipeline.buffers[0])
        scores = warp_specialized.result(scores_acc, still_running=pv_groups)
        scores, lookahead = self._bias_and_mask(step, scores, masked, state.lookahead)
        # This also waits for V[step], which is why no `P @ V` waits for its V.
        softmax, probs, rescale = self._softmax(step, state.softmax, scores)

        out = wait_for_out()
        block.v_pipeline.release(item - 1)
        out *= registers.broadcast_per_row(rescale, out)
        probs = warp_specialized.rounded(probs, block.plan.problem.dtype)
        return _State(softmax, probs, out, lookahead)

    def _turn_on_tensor_cores(self) -> contextlib.AbstractContextManager[None]:
        """With ping-pong, waits for this consumer's turn on entry, and passes it on at the exit."""
        if self.block.pingpong is None:
            return contextlib.nullcontext()
        return self.block.pingpong.turn(self.block.consumer.index)

    def _issue_scores(self, step: jax.Array | int, scores_acc: Ref) -> None:
        """Issues `S = Q @ K[step].T`."""
        consumer, item = self.block.consumer, self.tile.steps_done + step
        (k_smem,) = self.block.k_pipeline.read(item)
        q_smem = consumer.rows_of(self.q_smem, self.block.counter_if_large(item))
        consumer.issue_matmul_transposed(scores_acc, q_smem, k_smem)

    def _bias_and_mask(
        self, step: jax.Array | int, scores: jax.Array, masked: bool, lookahead: _Lookahead | None
    ) -> tuple[jax.Array, _Lookahead | None]:
        """Releases K[step], applies any cap and bias to S, and sets the hidden scores to -inf.

        With a bias, the result has been scaled. It comes with the next step's `lookahead`.
        """
        block, mask, item = self.block, self.work.mask, self.tile.steps_done + step
        block.k_pipeline.release(item)
        scores = soft_cap.apply(block.plan.problem, scores, block.scale)
        if block.bias_pipeline:
            scores = block.bias_pipeline.logits(item, block.consumer, scores, block.logit_scale)
        if lookahead:
            scores = mask.apply(scores, self.first_row, lookahead.key_tile, lookahead.words)
            return scores, self._look_ahead(step + 1, lookahead.following_tile)
        if masked:
            scores = mask.apply(scores, self.first_row, self.work.loop.tile_at(step))
        return scores, None

    def _look_ahead(self, step: jax.Array | int, key_tile: jax.Array) -> _Lookahead:
        words = self.work.mask.load_words(WGMMA_M, self.first_row, key_tile)
        return _Lookahead(key_tile, words, self.work.loop.tile_after(step))

    def _softmax(
        self, step: jax.Array | int, softmax: Softmax, scores: jax.Array
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Updates the online softmax, releases the step's bias, and waits for V[step].

        Returns the new softmax state, P, and the factor that brings O to the new row maxima.
        """
        block, item = self.block, self.tile.steps_done + step
        scale = None if block.bias_pipeline else block.logit_scale * LOG2_E
        softmax, probs, rescale = softmax.update(scores, scale)
        if block.bias_pipeline:
            block.bias_pipeline.release(item)
        # V[step] is not read until the next `P @ V`. We wait here because an mbarrier wait is a
        # loop, which stops ptxas from moving the wait for O ahead of the softmax.
        block.v_pipeline.wait(item)
        return softmax, probs, rescale

    def _last_matmul(self, state: _State, out_acc: Ref) -> jax.Array:
        """Adds the last step's `P @ V`, and returns O."""
        block = self.block
        item = self.tile.steps_done + self.work.loop.steps - 1
        wait_for_out = block.consumer.resume(out_acc, state.out)
        wgmma_tiles.issue_matmul_add(out_acc, state.probs, *block.v_pipeline.read(item))
        out = wait_for_out()
        block.v_pipeline.release(item)
        return out

    def _zero_stale_values(self, barrier: Ref) -> None:
        """Zeroes the rows of V in shared memory that lie past `kv_length`.

        Those rows may hold NaN, which a probability of 0 does not cancel. A tile that has any is
        always that of step 0. Consumer 0 zeroes them, and all consumers then meet at `barrier`.
        """
        block, tile_kv = self.block, self.block.plan.tile_kv
        kv_length = self.work.mask.band.columns
        real_rows = kv_length - self.work.loop.tile_at(0) * tile_kv
        (v_smem,) = block.v_pipeline.read(self.tile.steps_done)

        def zero_64_rows(index: jax.Array) -> None:
            for buffer in v_smem:
                rows = buffer.at[pl.ds(index * WGMMA_M, WGMMA_M)]
                stale = registers.iota(rows.shape, 0) >= real_rows - index * WGMMA_M
                values = plgpu.load(rows, layout=registers.LAYOUT)
                mosaic.store(rows, jnp.where(stale, 0, values))

        @pl.when(real_rows < tile_kv)
        def _() -> None:
            @pl.when(block.consumer.index == 0)
            def _() -> None:
                pl.loop(divide(real_rows, WGMMA_M)[0], tile_kv // WGMMA_M)(zero_64_rows)
                plgpu.commit_smem()  # This fence makes the stores visible to `wgmma`.

            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)


def _with_at_least_one_step(mask: Mask, loop: TileLoop, is_split: bool) -> tuple[Mask, TileLoop]:
    """Gives a work tile that sees no key one step, on key tile 0 with every key hidden.

    That step yields zeros, so the kernel needs no separate code for an empty loop. It is
    masked even though `masked_steps` is 0, because `plan.masks_first_step` holds for these calls.
    The call's own masks hide that tile, unless it belongs to another split of the keys.
    """
    empty = loop.steps == 0
    if is_split:
        mask = mask.with_band(columns=jnp.where(empty, 0, mask.band.columns), has_partial_tile=True)
    return mask, TileLoop(
        steps=jnp.maximum(loop.steps, 1),
        masked_steps=loop.masked_steps,
        tile_at=lambda step: jnp.where(empty, 0, loop.tile_at(step)),
    )
