"""Hopper's matmul kernel: persistent and warp-specialised, with TMA loads and `wgmma`.

Grid. There is at most one block for each SM. The output is cut into (tile_m, tile_n) work tiles,
and `plan.scheduler` deals them to the blocks in turn, with no atomics. They are numbered in panels
that snake over the output, so that blocks which run at the same time share operands in L2.

Roles. A block has three warpgroups of 128 threads. The last is the producer, which only issues TMA
loads. The first two are consumers, which multiply and store. They have two ways to share the work:

- Cooperative: both work on every tile, and each takes half of its rows.
- Ping-pong (`plan.pingpong`): they take whole tiles alternately. An order barrier lets only one of
  them into its main loop at a time, so one's epilogue runs while the other uses the tensor cores.

Pipeline. Shared memory holds a ring of `plan.stages` slots. A slot holds one stage, which is a
(tile_m, tile_k) tile of a and a (tile_k, tile_n) tile of b. Each slot has two mbarriers:

    producer, for each step along k:          consumer, for each step along k:
      wait for empty[slot]                      wait for full[slot]
      start the TMA loads of a and b,           issue this stage's wgmma
      which arrive on full[slot]                wait until the previous wgmma has finished
                                                arrive on empty[previous slot]

So one `wgmma` runs while the next is issued. The ring does not restart between work tiles: the
producer loads the next tile's first stages while the consumers are in the epilogue. In ping-pong,
only one consumer reads a stage, and a slot has a separate full barrier for each consumer.

`warp_specialized.run` starts and ends all this. It has the consumers mark every slot as empty,
gives consumer 0 the first turn, and waits for the last releases and stores before a block exits.

Multicast. With `plan.multicast`, a cluster of two blocks takes two neighbouring tiles that need the
same tile of a (or of b). Each block loads half of it, and TMA writes that half into both blocks. So
the empty barriers then count the consumers of both blocks.

Epilogue. The sums stay in registers, as 32-bit accumulators of 64 rows. A consumer takes them in
subtiles of up to 8 KiB. For each subtile it applies the scales, bias, activation and residual,
writes the result to one of its two staging buffers in shared memory, and starts a TMA store.

Split k. With `plan.split_k`, each part of k is a work tile of its own. The kernel stores
float32 sums, and XLA adds the parts and applies the epilogue. With `plan.cluster_k` as well, the
blocks of a cluster take one tile's parts and add them through distributed shared memory. That grid
is not persistent: it has a cluster for every tile.

Swap. A `wgmma` has 64 rows, but as few as 8 columns, and only its left operand may come from
registers. So for a small m, or for weights that must be converted, `plan.swap` computes the
transposed product. "Rows" and "columns" below are `wgmma`'s: m and n as a rule, n and m if swapped.

Reading Pallas. This Python runs once, to trace the code of one warpgroup. A Python `if` or `for` is
resolved then, as a template's would be. `pl.when`, `lax.cond`, `pl.loop` and `lax.fori_loop` are
branches and loops on the GPU. A `jax.Array` is a value in registers. A `Ref` is memory, where
`ref.at[...]` is a view and `pl.ds(start, size)` is a slice. One elected thread issues each copy.
A barrier counts one arrival for each warpgroup or copy, and Pallas tracks its phase and its bytes.
A `plgpu.wgmma` is one commit group, with as many instructions as its operands need along k.

The file starts with the entry point, the two roles, the main loop, the loads and the epilogue. The
optional features come last, and a plain matmul uses none of them. wgmma_plan.py has the sizes. The
grouped matmul and the convolution are subclasses of `MatmulKernel`. An `arch` without `inline_ptx`
or `ref_layouts` is JAX's interpreter, so a GPU never takes those branches.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Index, Ref, as_ref
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Arch
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.smem import transposed
from pallas_kernels.hopper.warp_specialized import WGMMA_M, OrderBarrier, Pipeline, Roles, rounded
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER, GRID, WARPGROUP, start_next_kernel
from pallas_kernels.matmul import plan as matmul_plan
from pallas_kernels.matmul import prologue
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import GROUP, Converted, Groups, Scales
from pallas_kernels.matmul.operands import Operand, pad_to
from pallas_kernels.matmul.plan import Stored, TilePosition
from pallas_kernels.matmul.wgmma_plan import CONSUMERS, INPUT_SLOTS, OUT_SLOTS, SUMS_WIDTH, Plan

ACCUMULATOR_LAYOUT = plgpu.Layout.WGMMA  # Which thread holds which value of a `wgmma`'s result.

# Takes a slot, and issues its stage's `wgmma`s. It yields after each, so that the loop can wait.
type Wgmmas = Callable[[jax.Array], Iterator[None]]
type Corner = tuple[jax.Array, jax.Array]  # A position in the output, along m and along n.


# The entry point.


def execute(
    plan: Plan,
    a: jax.Array,
    b: jax.Array,
    scales: Scales,
    bias: jax.Array | None,
    *other_inputs: jax.Array | None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Runs a matmul on this kernel. `execute` in plan.py describes the arrays and the result."""
    if not plan.card.arch.distributed_smem:  # JAX's interpreter adds a split k in a second launch.
        plan = dataclasses.replace(plan, cluster_k=False)
    return matmul_plan.execute(_launch, plan, a, b, scales, bias, *other_inputs)


def _launch(plan: Plan, operands: list[jax.Array], epilogue: Epilogue[jax.Array]) -> Stored:
    inputs = Inputs.of(plan, operands, epilogue)
    outputs = MatmulKernel(plan).launch(_with_halves(plan, inputs) if plan.gates else inputs)
    matrices = [x.reshape(-1, plan.problem.m, plan.out_columns) for x in outputs.matrices]
    return Stored(matrices, outputs.column_sums)


# The kernel's arguments. A field is None or empty if the plan lacks its feature.


class Inputs[T](NamedTuple):
    """What the kernel reads from global memory: arrays outside the kernel, and refs inside it."""

    a: T
    b: T
    group_scales: T | None = None  # Of quantised weights. They pass through the pipeline.
    operand_scales: Sequence[T] = ()  # Of a and of b, if both have 8 bits.
    prologue_vectors: Sequence[T] = ()
    group_sizes: T | None = None  # Of a grouped matmul.
    epilogue: Epilogue[T] = Epilogue()

    @staticmethod
    def of(
        plan: Plan, operands: list[jax.Array], epilogue: Epilogue[jax.Array]
    ) -> Inputs[jax.Array]:
        """Names the arrays of `plan.kernel_inputs`, which any prologue's vectors follow."""
        a, b, *rest = operands
        if plan.problem.format.scales_both:
            return Inputs(a, b, operand_scales=rest, epilogue=epilogue)
        group_scales = rest.pop(0) if plan.group_scales else None
        return Inputs(a, b, group_scales, prologue_vectors=rest, epilogue=epilogue)


class Outputs[T](NamedTuple):
    """What the kernel writes to global memory."""

    matrices: list[T]  # The result, and perhaps the values before the activation.
    column_sums: T | None
    prologue_rows: T | None


class Stage[T](NamedTuple):
    """One value, such as a buffer or its loader, for each tile that a stage holds."""

    a: T
    b: T
    group_scales: T | None = None

    def map[U](self, function: Callable[[T], U]) -> Stage[U]:
        scales = None if self.group_scales is None else function(self.group_scales)
        return Stage(function(self.a), function(self.b), scales)


class Scratch(NamedTuple):
    """A block's shared memory and barriers."""

    # The pipeline's buffers and the slots of `PeerPartials`, which may be the same bytes.
    stages_and_partials: tuple[Stage[Ref], Sequence[Ref]]
    pipeline: Pipeline
    staging: Ref  # The epilogue's buffers, indexed by consumer and then by slot.
    input_slots: InputSlots | None
    peer_partials: PeerPartials | None
    order: OrderBarrier | None
    prologue: PrologueScratch | None
    producer_barrier: Ref | None  # For a subclass whose producer waits for its own loads.


@dataclasses.dataclass(frozen=True)
class Block:
    """The kernel's refs, as one warpgroup of a block sees them."""

    warpgroup: jax.Array  # 0 or 1 in a consumer, and 2 in the producer.
    inputs: Inputs[Ref]
    outputs: Outputs[Ref]
    scratch: Scratch

    @property
    def stages(self) -> Stage[Ref]:
        """The pipeline's buffers. The first axis of each is the slot."""
        stages, _ = self.scratch.stages_and_partials
        return stages

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Holds the tensor cores for this consumer, in ping-pong with several tiles a block."""
        order = self.scratch.order
        return order.turn(self.warpgroup) if order else contextlib.nullcontext()


# The kernel: its launch, its producer and its consumers.


@dataclasses.dataclass(frozen=True)
class MatmulKernel[Work: TilePosition]:
    """The kernel for one plan. Another op overrides where its tiles come from and go to.

    Below, `index` counts the work tiles that this block has taken, and `work` says where one lies.
    """

    plan: Plan

    def launch(self, inputs: Inputs[jax.Array]) -> Outputs[jax.Array]:
        plan = self.plan

        def make_roles(
            warpgroup: jax.Array, inputs: Inputs[Ref], outputs: Outputs[Ref], scratch: Scratch
        ) -> Roles:
            return self.roles(Block(warpgroup, inputs, outputs, scratch))

        epilogue = inputs.epilogue.map_vectors(functools.partial(_readable_vector, plan))
        out_types = Outputs(
            matrices=[self.out_type()] * epilogue.results,
            column_sums=plan.column_sums_type if plan.sums_columns else None,
            prologue_rows=_prologue_rows_type(plan) if plan.problem.prologue else None,
        )
        (outputs,) = warp_specialized.run(
            make_roles,
            inputs._replace(epilogue=epilogue),
            card=plan.card,
            name=self.name,
            out_type=[out_types],
            scratch=[self.scratch()],
            clusters=plan.clusters,
            cluster=plan.cluster_size,
            consumers=CONSUMERS,
            registers=self._registers(),
            producer_warp=self.one_producer_warp,
            prefetch=functools.partial(_prefetch_weights, self) if self.prefetches else None,
            starts_next_kernel=not self.prefetches,
        )
        return outputs

    def roles(self, block: Block) -> Roles:
        tiles = self.plan.scheduler.count()
        producer = functools.partial(self._producer, block, tiles)
        consumer = functools.partial(self._consumer, block, tiles)
        return producer, consumer

    # The producer.

    def _producer(self, block: Block, tiles: jax.Array) -> None:
        loading = _await_prologue(self.plan, block) if self.plan.problem.prologue else block

        @pl.loop(0, tiles)
        def _each_tile(index: jax.Array) -> None:
            self.load_tile(loading, index, self._work_tile(index))

        if self.prefetches:  # The next kernel's prefetch then fills the gap after these loads.
            start_next_kernel(self.plan.card)
        self.round_loads_to_tf32(block)

    def load_tile(self, block: Block, index: jax.Array, work: Work) -> None:
        """Loads each stage of a work tile, as soon as a slot is empty."""
        loop = self.mainloop(block, index, work)

        def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
            block.scratch.pipeline.acquire(slot)
            full = loop.full_barrier(slot)
            stage = block.stages.map(lambda buffer: buffer.at[slot])
            self.load_stage(block, work, step, stage, full)
            return loop.next_slot(slot)

        lax.fori_loop(0, loop.steps, load_step, loop.first_slot())

    def load_stage(
        self, block: Block, work: Work, step: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        """Starts the TMA loads of one stage. Each of them arrives on the barrier `full`."""
        k, loader = self.k_tile(work, step), self.loaders.a
        a = block.inputs.a if self.plan.problem.prologue else in_batch(block.inputs.a, work)
        loader.load(a, loader.corner(work.m, k), stage.a, full)
        self.load_weights(block, work, k, stage, full)

    def load_weights(
        self, block: Block, work: Work, k: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        """Starts the loads of the `k`th tile of b, and of any scales that go with it."""
        loader = self.loaders.b
        loader.load(in_batch(block.inputs.b, work), loader.corner(work.n, k), stage.b, full)
        if loader_of_scales := self.loaders.group_scales:
            assert block.inputs.group_scales is not None and stage.group_scales is not None
            scales = in_batch(block.inputs.group_scales, work)
            corner = loader_of_scales.corner(work.n, k)
            loader_of_scales.load(scales, corner, stage.group_scales, full)

    def round_loads_to_tf32(self, block: Block) -> None:
        """Makes TMA round float32 operands, by editing the descriptors of the loads traced so far.

        It emits no instruction, which is why it can stand after those loads.
        """
        rows = block.outputs.prologue_rows
        a = block.inputs.a if rows is None else rows
        mosaic.round_loads_to_tf32(self.plan.card.arch, [a, block.inputs.b])

    # The consumers.

    def _consumer(self, block: Block, tiles: jax.Array) -> None:
        if self.plan.problem.prologue:
            _run_prologue(self.plan, block)
        # In ping-pong, a consumer takes every other tile. Otherwise both take all of them.
        first, stride = (block.warpgroup, CONSUMERS) if self.plan.pingpong else (0, 1)
        own_tiles = lax.div(tiles - first + stride - 1, jnp.int32(stride))

        @pl.loop(0, own_tiles)
        def _each_tile(count: jax.Array) -> None:
            index = first + count * stride
            self.compute_tile(block, index, self._work_tile(index))

        self.even_out_turns(block, one_turn_short=own_tiles * CONSUMERS < tiles)

    def even_out_turns(self, block: Block, one_turn_short: jax.Array) -> None:
        """Takes an empty turn if need be, since the order barrier needs equally many from both."""
        if block.scratch.order:

            @pl.when(one_turn_short)
            def _empty_turn() -> None:
                with block.turn():
                    pass

    def compute_tile(self, block: Block, index: jax.Array, work: Work) -> None:
        """Multiplies and stores this consumer's part of a work tile."""
        plan = self.plan
        writer = self.writer(block, work)
        column_sums = _column_sums(self, block, work, writer)
        operand_scales = _operand_scales(plan, block, work, writer)

        def compute(*accs: Ref) -> None:
            # These loads are for the epilogue. Starting them now hides them behind the main loop.
            early_vectors = writer.load_early_vectors() if plan.holds_vectors else None
            epilogue_input = _start_epilogue_input(self, block, work, writer)

            # The main loop.
            if operand_scales and plan.promotion:
                sums = _promoting_main_loop(self, block, index, work, operand_scales)
            else:
                wgmmas = self.wgmmas(block, accs)
                of_columns = self.mainloop(block, index, work).multiply(wgmmas, column_sums)
                sums = Sums([acc[...] for acc in accs], of_columns)
            if operand_scales:
                sums = Sums(operand_scales.apply_constant(sums.products), sums.of_columns)

            # The epilogue.
            def store(sums: Sums) -> None:
                vectors = writer.load_early_vectors() if early_vectors is None else early_vectors
                writer.store(sums.products, vectors, epilogue_input)
                if column_sums and sums.of_columns is not None:
                    column_sums.store(sums.of_columns)

            if plan.cluster_k:
                _add_across_cluster(block, sums, store)
            else:
                store(sums)

        if plan.promotion:  # That loop keeps its totals in ordinary registers.
            compute()
        else:
            widths = [plan.columns] * plan.accumulators
            dtype = plan.problem.format.accumulator
            warp_specialized.with_accumulators(compute, *widths, dtype=dtype)

    def wgmmas(self, block: Block, accs: Sequence[Ref]) -> Wgmmas:
        """Returns the function that adds the product of one stage to the accumulators."""
        plan, format = self.plan, self.plan.problem.format
        groups = own_row_groups(plan, block)
        if isinstance(format, Converted):
            return _converting_wgmmas(self, format, block, accs, groups)

        def issue(slot: jax.Array) -> Iterator[None]:
            stage, whole_k = self.stage_tiles(block, slot), pl.ds(0, plan.tile_k)
            by_group = [_wgmma_operands(plan, stage, group, whole_k) for group in groups]
            for slice_of_k in zip(*by_group, strict=True):
                for acc, (left, right) in zip(accs, slice_of_k, strict=True):
                    plgpu.wgmma(acc, left, right)
                    yield

        return issue

    def writer(self, block: Block, work: Work) -> TileWriter:
        """Returns what stores this consumer's part of a work tile."""
        plan = self.plan
        rows, _ = plan.stored_block
        first_row = 0 if plan.pingpong else block.warpgroup * rows
        return (GatingWriter if plan.gates else TileWriter)(
            plan=plan,
            outs=[self.out_matrix(out, work) for out in block.outputs.matrices],
            staging=block.scratch.staging.at[block.warpgroup],
            epilogue=block.inputs.epilogue.map_vectors(lambda ref: in_batch(ref, work)),
            m_start=work.m * plan.tile_m + (0 if plan.swap else first_row),
            n_start=work.n * plan.stored_tile_n + (first_row if plan.swap else 0),
        )

    # Where a work tile lies, in the pipeline and in global memory.

    def _work_tile(self, index: jax.Array) -> Work:
        # A subclass with another type of work tile has its own `roles`, and never comes here.
        return cast("Work", self.plan.scheduler.work_tile(index))

    def mainloop(self, block: Block, index: jax.Array, work: Work) -> Mainloop:
        return Mainloop(self.plan, block, index, self.plan.steps)

    def k_tile(self, work: TilePosition, step: jax.Array) -> jax.Array:
        """Returns which tile along k a step reads. If k is split, a work tile has only one part."""
        return work.part * self.plan.steps + step

    def stage_tiles(self, block: Block, slot: jax.Array) -> Stage[Ref]:
        """Returns the tiles in a slot, in the form in which `wgmma` reads them."""
        loaders, stage = self.loaders, block.stages.map(lambda buffer: buffer.at[slot])
        return stage._replace(a=loaders.a.for_wgmma(stage.a), b=loaders.b.for_wgmma(stage.b))

    def out_matrix(self, out: Ref, work: Work) -> Ref:
        """Returns the matrix of an output that a work tile lies in."""
        plan = self.plan
        return out.at[work.batch * plan.stored_parts + (0 if plan.cluster_k else work.part)]

    def input_matrix(self, epilogue_input: Ref, work: Work) -> Ref:
        """Returns the matrix of the epilogue's input that a work tile lies in."""
        return in_batch(epilogue_input, work)

    # What the launch needs to know.

    @property
    def name(self) -> str:
        return "pallas_matmul"

    @property
    def one_producer_warp(self) -> bool:
        """Whether three of the producer's four warps stay idle."""
        return False

    @property
    def prefetches(self) -> bool:
        """Whether a block prefetches its first weights while the kernel before it still runs."""
        return self.plan.problem.thin

    @functools.cached_property
    def loaders(self) -> Stage[TileLoader]:
        plan = self.plan
        (a, b), scales = plan.operands, plan.group_scales
        weights_loader = _halves_loader if plan.gates else _loader
        return Stage(
            a=_loader(plan, a, multicast=plan.multicast == "a"),
            b=weights_loader(plan, b, multicast=plan.multicast == "b"),
            group_scales=weights_loader(plan, scales, multicast=False) if scales else None,
        )

    @property
    def copies_per_stage(self) -> int:
        return sum(loader.copies for loader in self.loaders if loader)

    def stage_buffers(self) -> Stage[Ref]:
        return self.loaders.map(lambda loader: loader.buffer(self.plan.stages))

    def scratch(self) -> Scratch:
        plan = self.plan
        teams = CONSUMERS if plan.pingpong else 1  # A team is the consumers that share a tile.
        pipeline = Pipeline.barriers_only(
            stages=plan.stages,
            copies=self.copies_per_stage,
            readers=CONSUMERS // teams,
            multicast=plan.multicast != "none",
            teams=teams,
        )
        buffers = self.stage_buffers(), PeerPartials.slots(plan) if plan.cluster_k else []
        if plan.partials_reuse_stages:  # Inside the kernel, a union unpacks like the tuple.
            buffers = cast("tuple[Stage[Ref], list[Ref]]", plgpu.RefUnion(*buffers))
        return Scratch(
            stages_and_partials=buffers,
            pipeline=pipeline,
            staging=staging_buffers(plan),
            input_slots=InputSlots.of(plan) if plan.input_by_tma else None,
            peer_partials=PeerPartials.of(plan) if plan.cluster_k else None,
            order=OrderBarrier.among(CONSUMERS) if plan.takes_turns else None,
            prologue=PrologueScratch.of() if plan.problem.prologue else None,
            producer_barrier=None,
        )

    def out_type(self) -> jax.ShapeDtypeStruct:
        plan = self.plan
        columns: tuple[int, ...] = (plan.out_columns,)
        if plan.paired and not plan.card.arch.ref_layouts:
            # Paired columns are staged as (n / 2, 2), and JAX's interpreter cannot reshape a ref.
            columns = (plan.out_columns // 2, 2)
        shape = (plan.problem.batch * plan.stored_parts, plan.problem.m, *columns)
        return jax.ShapeDtypeStruct(shape, plan.out_dtype)

    def _registers(self) -> tuple[int, int] | None:
        """Returns how the producer and a consumer share the 3 x 168 registers that they start with.

        A producer that issues many copies needs more for their coordinates. Consumers can spare
        those only if their accumulators are small. A block that shares its SM takes no more
        than it uses, and so has none to move.
        """
        if self.plan.shares_sm:
            return None
        if self.copies_per_stage > 8 and self.plan.accumulator_registers <= 128:
            return 56, 224
        return 40, 232


class Sums(NamedTuple):
    """What one consumer's main loop leaves in registers."""

    products: list[jax.Array]  # One array for each accumulator.
    of_columns: jax.Array | None  # The total of `ColumnSums`.


def in_batch(ref: Ref, work: TilePosition) -> Ref:
    """Returns a work tile's matrix. An array with a single matrix shares it with the batch."""
    return ref.at[work.batch if ref.shape[0] > 1 else 0]


def own_row_groups(plan: Plan, block: Block) -> list[Index]:
    """Returns which of a tile's groups of `plan.row_group` rows this consumer computes."""
    rows, _ = plan.stored_block
    count = rows // plan.row_group
    first = 0 if plan.pingpong else block.warpgroup * count
    groups = [first + offset for offset in range(count)]
    if plan.gates and plan.swap:  # It also takes the same groups of the tile's second half.
        groups += [group + plan.rows // 2 // plan.row_group for group in groups]
    return groups


# The main loop.


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """One work tile's passage through the pipeline, in which it takes `steps` consecutive slots.

    Attributes:
      index: The number of work tiles that the block has taken before this one.
      steps_before: The steps of all those tiles. It is given only if tiles differ in their steps.
    """

    plan: Plan
    block: Block
    index: jax.Array
    steps: Index
    steps_before: jax.Array | None = None

    def multiply(self, wgmmas: Wgmmas, column_sums: ColumnSums | None) -> jax.Array | None:
        """Runs a consumer's loop over k, until all `wgmma`s are done. Returns any column sums."""
        # With a single slot, nothing can be loaded until the `wgmma`s that read it have finished.
        overlaps, unroll = self.plan.stages > 1, self.plan.unroll
        # A step hands the next one its own slot, and the column sums so far.
        type Carry = tuple[jax.Array, jax.Array | None]

        def step(slot: jax.Array, previous: jax.Array | None, total: jax.Array | None) -> Carry:
            plgpu.barrier_wait(self.full_barrier(slot))
            for count, _ in enumerate(wgmmas(slot)):
                plgpu.wgmma_wait(1 if overlaps else 0)  # That many may still be running.
                if count == 0:
                    # Only this stage's first `wgmma` can be running, so the previous slot is free.
                    if overlaps and previous is not None:
                        self.release(previous)
                    if column_sums and total is not None:
                        total = column_sums.add(slot, total)
            if not overlaps:
                self.release(slot)
            return slot, total

        def next_steps(count: int, carry: Carry) -> Carry:
            for _ in range(count):
                previous, total = carry
                carry = step(self.next_slot(previous), previous, total)
            return carry

        # The first step has no slot to release, so it stands before the loop. So do the steps that
        # fill no whole trip: after the loop, they would make ptxas serialise the `wgmma`s.
        trips, left_over = self.steps - 1, 0
        if unroll > 1:
            assert isinstance(trips, int)
            trips, left_over = divmod(trips, unroll)
        zeros = column_sums.zeros() if column_sums else None
        with self.block.turn():
            carry = next_steps(left_over, step(self.first_slot(), None, zeros))
            if not isinstance(trips, int) or trips > 0:
                carry = lax.fori_loop(0, trips, lambda _, carry: next_steps(unroll, carry), carry)
        # The turn ends before the last `wgmma` does, so that the tensor cores do not fall idle.
        last_slot, total = carry
        if overlaps:
            plgpu.wgmma_wait(0)
            self.release(last_slot)
        return total

    def each_stage[T](self, visit: Callable[[jax.Array, jax.Array, T], T], carry: T) -> T:
        """Runs a loop with no overlap. `visit(step, slot, carry)` must release its slot."""

        def wait_and_visit(step: jax.Array, state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            slot, carry = state
            plgpu.barrier_wait(self.full_barrier(slot))
            return self.next_slot(slot), visit(step, slot, carry)

        _, carry = lax.fori_loop(0, self.steps, wait_and_visit, (self.first_slot(), carry))
        return carry

    def release(self, slot: jax.Array) -> None:
        if self.plan.problem.format.in_registers:
            plgpu.commit_smem()  # This fence orders the threads' loads before TMA's next write.
        self.block.scratch.pipeline.free(slot)

    def full_barrier(self, slot: jax.Array) -> Ref:
        """Returns the barrier on which a slot's loads arrive for this tile.

        Pallas flips a waiter's parity at each wait, so a waiter cannot skip a phase. A ping-pong
        consumer skips the other's tiles, so each has its own barriers.
        """
        if self.plan.pingpong:
            consumer = lax.rem(self.index, jnp.int32(CONSUMERS))
            slot += consumer * self.plan.stages
        return self.block.scratch.pipeline.full.at[slot]

    def first_slot(self) -> jax.Array:
        """Returns where the block's earlier tiles, those of both consumers, have left the ring."""
        stages, steps_before = self.plan.stages, self.steps_before
        if steps_before is None:
            steps_before = self.index * (self.steps % stages)
        return lax.rem(steps_before, jnp.int32(stages))

    def next_slot(self, slot: jax.Array) -> jax.Array:
        stages = self.plan.stages
        if stages.bit_count() == 1:
            return (slot + 1) & (stages - 1)
        return lax.select(slot == stages - 1, jnp.int32(0), slot + 1)


def _wgmma_operands(
    plan: Plan, stage: Stage[Ref], group: Index, span: pl.Slice
) -> Iterator[tuple[Ref, Ref]]:
    """Yields the left and right operands that multiply one group of 64 rows, over a `span` of k.

    There is one pair as a rule, and Pallas cuts it into instructions. But if an operand was loaded
    by swizzle lines along k (see `LineLoader`), there is a pair for each line.
    """
    a, b = plan.operands
    depth = min([span.size, *(x.line for x in (a, b) if x.ragged and x.axes[0] != "k")])
    left, right = (stage.b, stage.a) if plan.swap else (stage.a, stage.b)
    left_has_k_first, right_has_k_first = (
        x.axes[0] == "k" for x in ((b, a) if plan.swap else (a, b))
    )
    for start in range(span.start, span.start + span.size, depth):
        rows, columns = pl.ds(group * WGMMA_M, WGMMA_M), pl.ds(0, plan.columns)
        ks = pl.ds(start, depth)
        rows_by_k = transposed(left.at[ks, rows]) if left_has_k_first else left.at[rows, ks]
        k_by_columns = (
            right.at[ks, columns] if right_has_k_first else transposed(right.at[columns, ks])
        )
        yield rows_by_k, k_by_columns


# The loads.

MOST_BOX_ROWS = 256  # The most that one TMA copy takes along an axis.


def _loader(plan: Plan, operand: Operand, multicast: bool) -> TileLoader:
    # JAX's interpreter has no layouts, so it loads even a ragged array in one copy.
    by_lines = operand.ragged and plan.card.arch.ref_layouts
    return (LineLoader if by_lines else TileLoader)(operand, multicast, plan.card.arch)


@dataclasses.dataclass(frozen=True)
class TileLoader:
    """Loads an operand's tile in one TMA copy, which also puts it in the layout of `wgmma`."""

    operand: Operand
    multicast: bool
    arch: Arch

    @property
    def copies(self) -> int:
        return 1

    def buffer(self, stages: int) -> Ref:
        operand = self.operand
        if not operand.swizzle:
            return as_ref(plgpu.SMEM((stages, *operand.tile), operand.dtype))
        return smem.tiles(stages, operand.tile, operand.dtype, operand.swizzle)

    def corner(self, outer: Index, k: Index) -> list[Index]:
        """Returns the start of the tile that is the `outer`th along m or n, and the `k`th on k."""
        index, operand = {"outer": outer, "k": k, "fixed": 0}, self.operand
        return [index[axis] * size for axis, size in zip(operand.axes, operand.tile, strict=True)]

    def load(self, matrix: Ref, corner: Sequence[Index], tile: Ref, full: Ref) -> None:
        """Starts to copy from `corner` of a matrix. TMA fills in zeros past the matrix's edges."""
        window = matrix.at[*map(pl.ds, corner, tile.shape)]
        cluster = CLUSTER if self.multicast else None
        plgpu.copy_gmem_to_smem(window, tile, full, collective_axes=cluster)

    def prefetch(self, matrix: Ref, corner: Sequence[Index]) -> None:
        """Starts to bring the tile at `corner` of a matrix into L2."""
        _prefetch_window(matrix, corner, self.operand.tile)

    def for_wgmma(self, tile: Ref) -> Ref:
        return tile


def _prefetch_window(matrix: Ref, corner: Sequence[Index], shape: Sequence[int]) -> None:
    box = [size if size <= MOST_BOX_ROWS else math.gcd(size, MOST_BOX_ROWS) for size in shape]
    by_axis = (range(0, size, stride) for size, stride in zip(shape, box, strict=True))
    for offsets in itertools.product(*by_axis):
        starts = (start + offset for start, offset in zip(corner, offsets, strict=True))
        plgpu.async_prefetch(matrix.at[*map(pl.ds, starts, box)])


# The epilogue.


@dataclasses.dataclass(frozen=True)
class TileWriter:
    """Stores one consumer's part of a tile, whose corner is at (`m_start`, `n_start`).

    It works a subtile at a time, so that staging takes little shared memory from the pipeline.

    A subtile lies in one accumulator, except with `plan.paired`. That is for int8 weights, which
    are read as 16-bit words of two neighbours along n. The even and the odd values of n then have
    an accumulator each, and a subtile interleaves the two.
    """

    plan: Plan
    outs: Sequence[Ref]  # This tile's matrix in each of `Outputs.matrices`.
    staging: Ref  # This consumer's `OUT_SLOTS` buffers.
    epilogue: Epilogue[Ref]  # Its scales and bias are those of this tile's matrix.
    m_start: jax.Array
    n_start: jax.Array

    def store(
        self,
        products: Sequence[jax.Array],
        early_vectors: Sequence[Epilogue[jax.Array]],
        epilogue_input: ThreadLoadedInput | TmaLoadedInput | None,
    ) -> None:
        stores = itertools.count()
        subtiles = zip(self._subtiles, self.corners(), strict=True)
        for index, ((row, column), corner) in enumerate(subtiles):
            accs = range(row // WGMMA_M, (row + self.plan.row_group) // WGMMA_M)
            inputs = epilogue_input.read(index) if epilogue_input else [None for _ in accs]
            by_accumulator = [
                self.results(products, early_vectors, acc, column, values)
                for acc, values in zip(accs, inputs, strict=True)
            ]

            for result, out in enumerate(self.outs):
                # Wait until TMA has read this staging slot. A tile's first store waits for both
                # slots, since the tile before may have ended on either one.
                count = next(stores)
                plgpu.wait_smem_to_gmem(OUT_SLOTS - 1 if count else 0, wait_read_only=True)
                values = [results[result] for results in by_accumulator]
                slot = self._slot(count % OUT_SLOTS, columns=values[0].shape[1])
                self.write_slot(slot, [rounded(x, self.plan.out_dtype) for x in values])
                plgpu.commit_smem()  # This fence and barrier let TMA see every thread's writes.
                self.store_slot(slot, out, *corner)
            if epilogue_input:
                epilogue_input.release(index)

    def _slot(self, index: int, columns: int) -> Ref:
        """Returns a staging buffer, or for a short last subtile its first tiles of 8 rows."""
        slot = self.staging.at[index]
        return slot if columns == self.plan.subtile_columns else slot.at[pl.ds(0, columns // 8)]

    @property
    def _subtiles(self) -> list[tuple[int, int]]:
        """The first row and column of each subtile, within this consumer's accumulators."""
        plan, (rows, columns) = self.plan, self.plan.stored_block
        return [
            (row, column)
            for column in range(0, columns, plan.subtile_columns)
            for row in range(0, rows, plan.row_group)
        ]

    def corners(self) -> list[Corner]:
        """Returns where each subtile lies in the output."""
        offsets = self._subtiles
        if self.plan.swap:
            offsets = [(column, row) for row, column in offsets]
        return [(self.m_start + m, self.n_start + n) for m, n in offsets]

    def load_early_vectors(self) -> list[Epilogue[jax.Array]]:
        """Loads each accumulator's scales and bias, if swapped. Each is then two registers."""
        plan, (rows, _) = self.plan, self.plan.stored_block
        if not plan.swap:
            return []
        return [
            self._load_vectors(row, plan.row_group, parity)
            for row in range(0, rows, plan.row_group)
            for parity in ((0, 1) if plan.paired else (None,))
        ]

    def _load_vectors(
        self, offset: int, span: int, parity: int | None = None
    ) -> Epilogue[jax.Array]:
        """Loads the scales and the bias for `span` values of n, or for those of one parity."""
        layout = _vector_layout(self.plan.n_axis)
        first = self.n_start + offset
        start, stride = (first, 1) if parity is None else (first >> 1, 2)
        size = span // stride

        def load(ref: Ref) -> jax.Array:
            # A value past the edge is never stored, so any that is in bounds will do for it.
            if not _is_whole_subtiles(self.plan, ref.size):
                axes = [(first + (parity or 0), 0, stride)]
                return mosaic.load_clamped(ref, axes, (size,), layout)
            window = pl.ds(pl.multiple_of(lax.min(start, ref.shape[0] - size), size), size)
            view = ref.at[window] if parity is None else ref.at[window, parity]
            return plgpu.load(view, layout=layout, optimized=False)

        return self.epilogue.load_vectors(load)

    def results(
        self,
        products: Sequence[jax.Array],
        early_vectors: Sequence[Epilogue[jax.Array]],
        acc: int,
        column: int,
        epilogue_input: jax.Array | None,
    ) -> list[jax.Array]:
        """Applies the epilogue to one accumulator's part of the subtile that starts at `column`."""
        sums = products[acc][:, column : column + self.width(column)]
        if epilogue_input is not None:
            epilogue_input = epilogue_input[:, : self.width(column)]
        return self.spread(early_vectors, acc, column).with_input(epilogue_input).apply(sums)

    def spread(
        self, early_vectors: Sequence[Epilogue[jax.Array]], acc: int, column: int
    ) -> Epilogue[jax.Array]:
        """Returns the epilogue with the scales and the bias of that part, in its shape."""
        plan, width = self.plan, self.width(column)
        vectors = early_vectors[acc] if plan.swap else self._load_vectors(column, width)
        return vectors.map_vectors(
            lambda vector: _broadcast(vector.astype("float32"), (WGMMA_M, width), plan.n_axis)
        )

    def width(self, column: int) -> int:
        """Returns how many columns of an accumulator lie in the subtile that starts at `column`."""
        _, columns = self.plan.stored_block
        return min(self.plan.subtile_columns, columns - column)

    def write_slot(self, slot: Ref, values: Sequence[jax.Array]) -> None:
        """Writes a subtile from registers to shared memory, where its axes are always (m, n)."""
        plan = self.plan
        if plan.line_staging:
            tiles = smem.as_tiles(slot)
            mosaic.store(transposed(tiles) if plan.swap else tiles, *values)
            return
        if plan.paired and plan.tiled_staging:
            mosaic.store_interleaved(slot, smem.tiled(plan.out_dtype, 128), *values)
            return
        for parity, value in enumerate(values):
            view = slot.at[:, :, parity] if plan.paired else slot
            if plan.swap:
                view = transposed(view)
                # `stmatrix` transposes tiles of 16-bit values. Anything else goes value by value.
                if plan.out_dtype == "float32" or not plan.tiled_staging:
                    value = smem.one_value_per_register(value)
            if plan.tiled_staging:
                mosaic.store(view, value)
            else:
                mosaic.store_with_conflicts(view, value)

    def store_slot(self, slot: Ref, out: Ref, m_start: jax.Array, n_start: jax.Array) -> None:
        """Starts to copy a subtile from shared to global memory, less what lies past the edges."""
        plan = self.plan
        height, width = plan.subtile
        if plan.line_staging:
            slot = smem.as_rows(slot)
            height, _ = slot.shape
        elif len(out.shape) == 3:  # The last axis holds pairs. See `MatmulKernel.out_type`.
            n_start, width = n_start >> 1, width // 2
        elif plan.paired and not plan.tiled_staging:
            slot = slot.reshape(height, width)
        if not plan.stores_by_tma:
            swizzle = width * ITEMSIZE[plan.out_dtype] if plan.line_staging else None
            mosaic.store_clipped(slot, swizzle, out, (m_start, n_start))
            return

        def copy(rows: int) -> None:
            window = out.at[pl.ds(m_start, rows), pl.ds(n_start, width)]
            source = slot if rows == height else slot.at[pl.ds(0, rows)]
            plgpu.copy_smem_to_gmem(source, window, commit_group=False)

        if _may_store_linearly(plan) and plan.covered != (plan.problem.m, plan.out_columns):
            whole, rest = divmod(plan.problem.m, height)
            if whole:
                pl.when((n_start == 0) & (m_start < whole * height))(lambda: copy(height))
            if rest:
                pl.when((n_start == 0) & (m_start == whole * height))(lambda: copy(rest))
        else:
            copy(height)
        # Every subtile commits a group, even an empty one, since the wait for a slot counts groups.
        plgpu.commit_smem_to_gmem_group()


def staging_buffers(plan: Plan) -> Ref:
    height, width = plan.subtile
    shape: tuple[int, ...] = (CONSUMERS, OUT_SLOTS, height, width)
    if plan.line_staging:
        return smem.line_stages(shape, plan.out_dtype, plan.card.arch)
    transforms: mosaic.Transforms = ()
    if plan.tiled_staging:
        transforms = smem.tiled(plan.out_dtype, 128)
    elif plan.paired:
        shape = (CONSUMERS, OUT_SLOTS, height, width // 2, 2)
    return as_ref(plgpu.SMEM(shape, plan.out_dtype, transforms=transforms))


def _may_store_linearly(plan: Plan) -> bool:
    """Says whether Mosaic may store a subtile with a linear copy, in place of a tiled one.

    It does so for an unswizzled subtile that spans whole rows. A linear copy is clipped only at the
    end of the whole array, so an overhang would land on the next row or the next matrix.
    """
    _, width = plan.subtile
    unswizzled = plan.card.arch.ref_layouts and not (plan.line_staging or plan.tiled_staging)
    return unswizzled and width == plan.out_columns


def _readable_vector(plan: Plan, vector: jax.Array) -> jax.Array:
    """Gives (batch, n) scales or a bias the shape in which `TileWriter` loads them.

    It loads a subtile's width at a time. Inline PTX can stop at the vector's end, but JAX's
    interpreter needs padding.
    """
    _, width = plan.subtile
    if not _is_whole_subtiles(plan, vector.shape[1]) and plan.card.arch.inline_ptx:
        return vector
    vector = pad_to(vector, (round_up(vector.shape[1], width),))
    return vector.reshape(len(vector), -1, 2) if plan.paired else vector


def _is_whole_subtiles(plan: Plan, length: int) -> bool:
    """Says whether a vector along n, or each half of a gate's, divides into subtiles."""
    _, width = plan.subtile
    return length % (plan.halves * width) == 0


def _vector_layout(axis: int) -> mosaic.RegisterLayout:
    """Returns the layout of a vector that runs along this axis of an accumulator."""
    other_axis = 1 if axis == 0 else 0
    return ACCUMULATOR_LAYOUT.reduce(other_axis)


def _broadcast(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), ACCUMULATOR_LAYOUT)


def _zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WGMMA_M, columns), jnp.float32), ACCUMULATOR_LAYOUT)


# Optional: converted weights.
#
# The tensor cores cannot multiply 16-bit activations by int8, int4 or FP8 weights. So the product
# is swapped, and the consumers load the weights into registers and convert them there.


def _converting_wgmmas[Work: TilePosition](
    kernel: MatmulKernel[Work], format: Converted, block: Block, accs: Sequence[Ref], groups: Groups
) -> Wgmmas:
    """Each fragment of the weights is converted while the `wgmma` of the one before it runs."""
    plan, dtype = kernel.plan, kernel.plan.problem.dtype
    # The compiler cannot fold this zero, so it keeps a constant in a register for `LOP3`.
    opaque_zero = block.warpgroup >> 8
    convert = format.converter(plan.card.arch, dtype, zero=opaque_zero)

    def issue(slot: jax.Array) -> Iterator[None]:
        stage = kernel.stage_tiles(block, slot)
        weights = [stage.b] if stage.group_scales is None else [stage.b, stage.group_scales]
        fragments = format.wgmma_fragments(dtype, convert, weights, groups, plan.tile_k)
        for k in range(0, plan.tile_k, GROUP):
            activations = transposed(stage.a.at[:, pl.ds(k, GROUP)])
            for acc in accs:
                plgpu.wgmma(acc, next(fragments), activations)
                yield

    return issue


# Optional: a gate, in which the first half of b's columns gates the second.
#
# A tile of b takes its first half from the gate's columns, and its second half from the same place
# among the others. The main loop multiplies it like any other tile, and leaves each gate in the
# same thread as the value that it multiplies.


def _halves_loader(plan: Plan, operand: Operand, multicast: bool) -> TileLoader:
    if operand.axes[0] == "k":
        return SideBySideLoader(operand, multicast, plan.card.arch)
    half = plan.problem.out_n * operand.tile[0] // plan.tile_n  # In rows, or in panels.
    return StackedLoader(operand, multicast, plan.card.arch, half)


def _with_halves(plan: Plan, inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """Gives each array that a `SideBySideLoader` reads an axis for its halves, with no copy."""

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], 2, -1)

    _, b = plan.operands
    return inputs._replace(
        b=split(inputs.b) if b.axes[0] == "k" else inputs.b,
        group_scales=jax.tree.map(split, inputs.group_scales),
    )


@dataclasses.dataclass(frozen=True)
class StackedLoader(TileLoader):
    """Loads an array whose first axis is along n, in one copy for each half."""

    second_half: int  # Where that starts.

    @property
    def copies(self) -> int:
        return 2

    def load(self, matrix: Ref, corner: Sequence[Index], tile: Ref, full: Ref) -> None:
        rows = tile.shape[0] // 2
        for half, start in enumerate(self._corners(corner)):
            super().load(matrix, start, tile.at[pl.ds(half * rows, rows)], full)

    def prefetch(self, matrix: Ref, corner: Sequence[Index]) -> None:
        rows, *others = self.operand.tile
        for start in self._corners(corner):
            _prefetch_window(matrix, start, (rows // 2, *others))

    def corner(self, outer: Index, k: Index) -> list[Index]:
        _, *others = super().corner(outer, k)
        return [outer * (self.operand.tile[0] // 2), *others]

    def _corners(self, corner: Sequence[Index]) -> list[Sequence[Index]]:
        first, *others = corner
        return [corner, [first + self.second_half, *others]]


class SideBySideLoader(TileLoader):
    """Loads a (k, 2, n / 2) array in one copy, since half of such a tile is not contiguous."""

    def buffer(self, stages: int) -> Ref:
        operand = self.operand
        if not operand.swizzle:
            return super().buffer(stages)
        (rows, width), swizzle = operand.tile, plgpu.SwizzleTransform(operand.swizzle)
        shape = (stages, rows // 8, width // operand.line, 8, operand.line)
        return as_ref(plgpu.SMEM(shape, operand.dtype, transforms=(swizzle,)))

    def corner(self, outer: Index, k: Index) -> list[Index]:
        rows, _, width = self._window
        return [k * rows, 0, outer * width]

    def load(self, matrix: Ref, corner: Sequence[Index], tile: Ref, full: Ref) -> None:
        if self.operand.swizzle:
            tile_rows, lines, _, line = tile.shape
            tile = mosaic.untiled(tile.reshape(tile_rows, 2, lines // 2, 8, 1, line), rank=3)
        else:
            tile = tile.reshape(self._window)
        super().load(matrix, corner, tile, full)

    def prefetch(self, matrix: Ref, corner: Sequence[Index]) -> None:
        _prefetch_window(matrix, corner, self._window)

    def for_wgmma(self, tile: Ref) -> Ref:
        return mosaic.untiled(tile)

    @property
    def _window(self) -> tuple[int, int, int]:
        rows, width = self.operand.tile
        return rows, 2, width // 2


class GatingWriter(TileWriter):
    """Stores `activation(gate) * up`, where those are the two halves of a consumer's sums."""

    def load_early_vectors(self) -> list[Epilogue[jax.Array]]:
        return [*super().load_early_vectors(), *self._second_half.load_early_vectors()]

    def results(
        self,
        products: Sequence[jax.Array],
        early_vectors: Sequence[Epilogue[jax.Array]],
        acc: int,
        column: int,
        epilogue_input: jax.Array | None,
    ) -> list[jax.Array]:
        plan, width = self.plan, self.width(column)
        if plan.swap:
            up_acc, up_column = acc + plan.accumulators // 2, column
        else:
            up_acc, up_column = acc, column + plan.columns // 2
        gate = products[acc][:, column : column + width]
        up = products[up_acc][:, up_column : up_column + width]
        of_gate = self.spread(early_vectors, acc, column)
        of_up = self._second_half.spread(early_vectors, up_acc, column)
        return of_gate.gate(of_gate.linear(gate), of_up.linear(up))

    @property
    def _second_half(self) -> TileWriter:
        """A writer that loads the scales and the bias of the second half."""
        n_start = self.n_start + self.plan.problem.out_n
        return TileWriter(self.plan, self.outs, self.staging, self.epilogue, self.m_start, n_start)


# Optional: two 8-bit operands, each with its own scales.
#
# Scales that are constant along k are applied once, after the main loop. But the scales may change
# with each block of `plan.promotion` values along k, and Hopper sums FP8 in too few bits. Then each
# block is multiplied into a new accumulator, scaled, and added to a float32 total ("promoted").


def _promoting_main_loop[Work: TilePosition](
    kernel: MatmulKernel[Work], block: Block, index: jax.Array, work: Work, scales: OperandScales
) -> Sums:
    plan, loop = kernel.plan, kernel.mainloop(block, index, work)
    groups, depth = own_row_groups(plan, block), plan.promotion
    assert depth
    k_blocks = plan.tile_k // depth

    def add_stage(step: jax.Array, slot: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        stage, k, totals = kernel.stage_tiles(block, slot), kernel.k_tile(work, step), list(totals)
        for k_block in range(k_blocks):
            factors = scales.load(k * k_blocks + k_block)  # These arrive during the `wgmma`s.
            for acc, group in enumerate(groups):
                product = _product(plan, stage, group, pl.ds(k_block * depth, depth))
                if k_block == k_blocks - 1 and acc == len(groups) - 1:
                    loop.release(slot)
                totals[acc] += _scaled(product, factors[acc])
        return totals

    with block.turn():
        return Sums(loop.each_stage(add_stage, [_zeros(plan.columns)] * plan.accumulators), None)


def _product(plan: Plan, stage: Stage[Ref], group: Index, span: pl.Slice) -> jax.Array:
    """Multiplies one group of rows over a `span` of a stage's k, and waits for the result."""

    def multiply(acc: Ref) -> jax.Array:
        for count, (left, right) in enumerate(_wgmma_operands(plan, stage, group, span)):
            plgpu.wgmma(acc, left, right)
            if count == 0:  # Overwriting the new accumulator saves the moves that would zero it.
                depth_in_16_bits = left.shape[1] * ITEMSIZE[plan.problem.dtype] // 2
                mosaic.overwrite_accumulator(plan.card.arch, depth_in_16_bits)
        return warp_specialized.result(acc)

    dtype = plan.problem.format.accumulator
    return warp_specialized.with_accumulators(multiply, plan.columns, dtype=dtype)


class Factor(NamedTuple):
    """A scalar, or a vector that runs along one axis of an accumulator."""

    value: jax.Array
    axis: int


class ScalesOfOperand(NamedTuple):
    """The scales of a or of b. The operand's outer axis is m for a, and n for b."""

    ref: Ref  # (outer, k), in global memory.
    start: jax.Array  # Where this consumer's part of the tile starts along the outer axis.
    extent: int  # The operand's size along the outer axis.
    axis: int  # Which axis of an accumulator the outer axis is.


@dataclasses.dataclass(frozen=True)
class OperandScales:
    """Loads scales straight from global memory, so that any shape will do with no copy.

    Neighbours along k share a sector of the cache.
    """

    plan: Plan
    a: ScalesOfOperand
    b: ScalesOfOperand

    def apply_constant(self, products: Sequence[jax.Array]) -> list[jax.Array]:
        """Applies the scales that are the same all along k."""
        return list(map(_scaled, products, self.load(None)))

    def load(self, k_block: jax.Array | None) -> list[list[Factor]]:
        """Returns each accumulator's factors for a block of k, or for None the constant ones."""
        plan = self.plan
        factors: list[list[Factor]] = [[] for _ in range(plan.accumulators)]
        for scales in (self.a, self.b):
            is_constant = scales.ref.shape[1] == 1
            if is_constant != (k_block is None):
                continue
            if scales.axis == 0:  # Each accumulator has its own rows.
                starts = range(0, plan.consumer_rows, WGMMA_M)
                values = [self._load(scales, row, WGMMA_M, k_block) for row in starts]
            else:
                values = [self._load(scales, 0, plan.columns, k_block)] * plan.accumulators
            for of_accumulator, value in zip(factors, values, strict=True):
                of_accumulator.append(Factor(value, scales.axis))
        return factors

    def _load(
        self, scales: ScalesOfOperand, offset: int, size: int, k_block: jax.Array | None
    ) -> jax.Array:
        """Returns `size` scales, or a scalar if they share one. Indices are clamped to the edge."""
        plan, ref, start = self.plan, scales.ref, scales.start + offset
        k = 0 if k_block is None else lax.min(k_block, jnp.int32(ref.shape[1] - 1))
        if ref.shape[0] == 1 or scales.extent == 1:
            return ref[0, k]
        if ref.shape[0] < scales.extent:  # One scale serves a block of the outer axis.
            outer, _ = divide(start, plan.problem.format.scale_block or 1)
            return ref[lax.min(outer, jnp.int32(ref.shape[0] - 1)), k]
        layout = _vector_layout(scales.axis)
        if plan.card.arch.inline_ptx:
            return mosaic.load_clamped(ref, [(start, 0, 1), (k, 0, 0)], (size,), layout)
        return plgpu.load(ref.at[pl.ds(start, size), k], layout=layout, optimized=False)


def _operand_scales(
    plan: Plan, block: Block, work: TilePosition, writer: TileWriter
) -> OperandScales | None:
    if not plan.problem.format.scales_both:
        return None
    of_a, of_b = (in_batch(ref, work) for ref in block.inputs.operand_scales)
    return OperandScales(
        plan,
        a=ScalesOfOperand(of_a, writer.m_start, plan.problem.m, plan.m_axis),
        b=ScalesOfOperand(of_b, writer.n_start, plan.problem.n, plan.n_axis),
    )


def _scaled(x: jax.Array, factors: Sequence[Factor]) -> jax.Array:
    """Multiplies x by its factors. A scalar goes into a vector first, which has fewer values."""
    x = x.astype(jnp.float32)
    scalars = [factor.value for factor in factors if factor.value.ndim == 0]
    vectors = [factor for factor in factors if factor.value.ndim == 1]
    if not vectors:
        return x * functools.reduce(operator.mul, scalars) if scalars else x
    for vector, axis in vectors:
        x *= _broadcast(vector * scalars.pop() if scalars else vector, x.shape, axis)
    return x


# Optional: the epilogue's input, which is a residual or the argument of an activation's derivative.
#
# It has the output's shape. `read(index)` returns a subtile of it, as one array for each of the
# subtile's accumulators. The epilogue calls `release(index)` after that, and after a fence.

EARLY_INPUT_REGISTERS = 16  # An input of at most this size waits in registers during the main loop.


def _start_epilogue_input[Work: TilePosition](
    kernel: MatmulKernel[Work], block: Block, work: Work, writer: TileWriter
) -> ThreadLoadedInput | TmaLoadedInput | None:
    if block.inputs.epilogue.input is None:
        return None
    matrix, corners = kernel.input_matrix(block.inputs.epilogue.input, work), writer.corners()
    if slots := block.scratch.input_slots:
        return TmaLoadedInput(kernel.plan, matrix, corners, slots, block.warpgroup)
    return ThreadLoadedInput(kernel.plan, matrix, corners)


class InputSlots(NamedTuple):
    """`INPUT_SLOTS` buffers for each consumer, and a barrier for each buffer."""

    buffers: Ref
    full: Ref

    @staticmethod
    def of(plan: Plan) -> InputSlots:
        count = CONSUMERS * INPUT_SLOTS
        buffers = smem.line_stages((count, *plan.subtile), plan.out_dtype, plan.card.arch)
        return InputSlots(buffers, as_ref(plgpu.Barrier(num_barriers=count)))


class TmaLoadedInput:
    """Starts to load the first subtiles into shared memory, and prefetches the others into L2."""

    def __init__(
        self,
        plan: Plan,
        matrix: Ref,
        corners: Sequence[Corner],
        slots: InputSlots,
        consumer: jax.Array,
    ) -> None:
        self._plan, self._slots, self._consumer = plan, slots, consumer
        self._windows = [matrix.at[*map(pl.ds, corner, plan.subtile)] for corner in corners]
        for index, window in enumerate(self._windows):
            if index < INPUT_SLOTS:
                self._load(index)
            else:
                plgpu.async_prefetch(window)

    def read(self, index: int) -> list[jax.Array]:
        plgpu.barrier_wait(self._slots.full.at[self._slot(index)])
        buffer = smem.as_tiles(self._slots.buffers.at[self._slot(index)])
        view = transposed(buffer) if self._plan.swap else buffer
        return [plgpu.load(view, layout=ACCUMULATOR_LAYOUT)]

    def release(self, index: int) -> None:
        if index + INPUT_SLOTS < len(self._windows):
            self._load(index + INPUT_SLOTS)

    def _load(self, index: int) -> None:
        slot, (buffers, full) = self._slot(index), self._slots
        plgpu.copy_gmem_to_smem(self._windows[index], smem.as_rows(buffers.at[slot]), full.at[slot])

    def _slot(self, index: int) -> jax.Array:
        return self._consumer * INPUT_SLOTS + index % INPUT_SLOTS


class ThreadLoadedInput:
    """Has each thread load its own values, which works for any shape, type and layout."""

    def __init__(self, plan: Plan, matrix: Ref, corners: Sequence[Corner]) -> None:
        self._plan, self._matrix, self._corners = plan, matrix, corners
        early = plan.accumulator_registers <= EARLY_INPUT_REGISTERS
        self._loaded = [self._load(corner) for corner in corners] if early else None

    def read(self, index: int) -> list[jax.Array]:
        return self._loaded[index] if self._loaded else self._load(self._corners[index])

    def release(self, index: int) -> None:
        """Does nothing, since no buffer is reused."""

    def _load(self, corner: Corner) -> list[jax.Array]:
        plan, (m, n) = self._plan, corner
        n_stride = 2 if plan.paired else 1
        return [
            mosaic.load_clamped(
                self._matrix,
                [(m, plan.m_axis, 1), (n + parity, plan.n_axis, n_stride)],
                (WGMMA_M, plan.subtile_columns),
                ACCUMULATOR_LAYOUT,
            )
            for parity in range(n_stride)
        ]


# Optional: k is split across a cluster, which adds the parts through distributed shared memory.
#
# Each block of the cluster multiplies one part of k for the same tile. Consumer `c` of every block
# then sends its sums to block `c`, which adds them in a fixed order and runs the epilogue. So two
# SMs share the epilogue, except in ping-pong, where only consumer 0 has a tile. A cluster takes a
# single tile, so the slots that receive the sums are written once and never need to be released.


class PeerPartials(NamedTuple):
    """The barriers with which a block receives the partial sums of the cluster's other blocks."""

    arrived: Ref
    # If the slots reuse the stages, this completes when all the blocks have left their main loops.
    stages_free: Ref | None

    @staticmethod
    def slots(plan: Plan) -> list[Ref]:
        """Describes a buffer for each array of `Sums`, with a slot for each other block."""
        widths = [plan.columns] * plan.accumulators + ([SUMS_WIDTH] if plan.sums_columns else [])
        # In tiles of 8 by 8, each warp's store is 256 contiguous bytes.
        return [smem.tiles(plan.split_k - 1, (WGMMA_M, w), "float32", swizzle=32) for w in widths]

    @staticmethod
    def of(plan: Plan) -> PeerPartials:
        stores = (plan.split_k - 1) * len(PeerPartials.slots(plan))
        arrived = as_ref(plgpu.Barrier(num_arrivals=stores))
        if not plan.partials_reuse_stages:
            return PeerPartials(arrived, None)
        busy_consumers = 1 if plan.pingpong else CONSUMERS
        stages_free = plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_arrivals=busy_consumers)
        return PeerPartials(arrived, as_ref(stages_free))


def _add_across_cluster(block: Block, sums: Sums, store: Callable[[Sums], None]) -> None:
    """Adds up this consumer's sums of all the blocks, and calls `store` in the one that does so."""
    barriers, (_, buffers) = block.scratch.peer_partials, block.scratch.stages_and_partials
    assert barriers
    rank, collector = lax.axis_index(CLUSTER), block.warpgroup
    values, structure = jax.tree.flatten(sums)
    if barriers.stages_free is not None:
        plgpu.barrier_arrive(barriers.stages_free)
        plgpu.barrier_wait(barriers.stages_free)

    @pl.when(rank != collector)
    def _send() -> None:
        slot = rank - (rank > collector).astype("int32")  # The collector itself has no slot.
        for value, buffer in zip(values, buffers, strict=True):
            plgpu.async_store_smem(
                value, buffer.at[slot], barriers.arrived, cluster_idx=collector, cluster_dim=CLUSTER
            )
            mosaic.relax_last_arrival()

    @pl.when(rank == collector)
    def _collect() -> None:
        plgpu.barrier_wait(barriers.arrived)
        totals = list(values)
        for index, buffer in enumerate(buffers):
            for slot in range(buffer.shape[0]):
                totals[index] += plgpu.load(buffer.at[slot], layout=ACCUMULATOR_LAYOUT)
        store(jax.tree.unflatten(structure, totals))


# Optional: the sums of b along k. In the gradient of a layer's weights, they are that of its bias.
#
# The consumers add up b from the stages while the tensor cores multiply it. Every tile along m
# reads the same columns of b, so only the first few consumers along m do this, for 64 columns each.


@dataclasses.dataclass(frozen=True)
class ColumnSums:
    """Keeps a (64, SUMS_WIDTH) total, with a row for each column of b, and reduces it at the end.

    That way, no values pass between threads inside the main loop.
    """

    plan: Plan
    b_stages: Ref
    out: Ref
    rank: jax.Array  # This consumer's place among all the consumers along m.
    n_start: jax.Array

    def zeros(self) -> jax.Array:
        return _zeros(SUMS_WIDTH)

    def add(self, slot: jax.Array, total: jax.Array) -> jax.Array:
        def added() -> jax.Array:
            columns = self.b_stages.at[slot, :, pl.ds(self.rank * WGMMA_M, WGMMA_M)]
            values = plgpu.load(transposed(columns), layout=ACCUMULATOR_LAYOUT).astype("float32")
            plgpu.commit_smem()  # TMA will overwrite what was just read.
            starts = range(0, self.plan.tile_k, SUMS_WIDTH)
            strips = (values[:, start : start + SUMS_WIDTH] for start in starts)
            return functools.reduce(operator.add, strips, total)

        return lax.cond(self._has_columns(), added, lambda: total)

    def store(self, total: jax.Array) -> None:
        start = self.n_start + self.rank * WGMMA_M

        @pl.when(self._has_columns() & (start < self.plan.problem.n))
        def _store() -> None:
            sums = total.sum(axis=1).astype(self.out.dtype)
            mosaic.store_with_conflicts(self.out.at[pl.ds(start, WGMMA_M)], sums)

    def _has_columns(self) -> jax.Array:
        return self.rank < self.plan.tile_n // WGMMA_M


def _column_sums[Work: TilePosition](
    kernel: MatmulKernel[Work], block: Block, work: Work, writer: TileWriter
) -> ColumnSums | None:
    if block.outputs.column_sums is None:
        return None
    rank = lax.div(writer.m_start, jnp.int32(kernel.plan.consumer_rows))
    out = kernel.out_matrix(block.outputs.column_sums, work)
    return ColumnSums(kernel.plan, block.stages.b, out, rank, writer.n_start)


# Optional: a prologue, which computes the single row of a. prologue.py says which ops it can be.
#
# In each block, the first consumer writes the block's own copy of that row to global memory. The
# producer waits for it, and then loads it by TMA like any other a.


class PrologueScratch(NamedTuple):
    warp_sums: Ref
    row_written: Ref  # The barrier that the producer waits on.

    @staticmethod
    def of() -> PrologueScratch:
        return PrologueScratch(as_ref(plgpu.SMEM((4,), "float32")), as_ref(plgpu.Barrier()))


def _prologue_rows_type(plan: Plan) -> jax.ShapeDtypeStruct:
    blocks = plan.clusters * plan.cluster_size
    return jax.ShapeDtypeStruct((blocks, 1, plan.problem.k), plan.problem.dtype)


def _run_prologue(plan: Plan, block: Block) -> None:
    scratch = block.scratch.prologue
    assert scratch

    @pl.when(block.warpgroup == 0)
    def _write_row() -> None:
        x, vectors = block.inputs.a, block.inputs.prologue_vectors
        row = _own_row(plan, block).at[0]
        prologue.compute_row(plan.problem, plan.card, x, vectors, row, scratch.warp_sums)
        # TMA reads through L2 and in the async proxy, so the stores must be visible to both.
        mosaic.fence(plan.card.arch, "fence.acq_rel.gpu; fence.proxy.async.global;")
        plgpu.barrier_arrive(scratch.row_written)


def _await_prologue(plan: Plan, block: Block) -> Block:
    """Waits for the block's row, and returns the block with that (1, k) matrix in place of a."""
    assert block.scratch.prologue
    plgpu.barrier_wait(block.scratch.prologue.row_written)
    return dataclasses.replace(block, inputs=block.inputs._replace(a=_own_row(plan, block)))


def _own_row(plan: Plan, block: Block) -> Ref:
    assert block.outputs.prologue_rows is not None
    rank = lax.axis_index(CLUSTER) if plan.cluster_size > 1 else 0
    return block.outputs.prologue_rows.at[lax.axis_index(GRID) * plan.cluster_size + rank]


# Optional: ragged operands.
#
# One TMA copy makes the 8-row tiles that `wgmma` reads, but only from an array that divides into
# them. Any other array takes one copy for each swizzle line of the tile (see hopper/smem.py).


class LineLoader(TileLoader):
    """Loads a tile as plain rows, into a buffer of shape (stages, lines, rows, one line)."""

    @property
    def copies(self) -> int:
        return len(self._box_corners)

    def buffer(self, stages: int) -> Ref:
        (rows, width), line = self.operand.tile, self.operand.line
        return smem.line_stages((stages, width // line, rows, line), self.operand.dtype, self.arch)

    def load(self, matrix: Ref, corner: Sequence[Index], tile: Ref, full: Ref) -> None:
        for row, column in self._box_corners:
            rows = smem.as_rows(tile.at[column // self.operand.line])
            box = rows.at[pl.ds(row, self._box_rows)]
            super().load(matrix, (corner[0] + row, corner[1] + column), box, full)

    def for_wgmma(self, tile: Ref) -> Ref:
        return as_ref(_LinesView(tile))

    @property
    def _box_rows(self) -> int:
        """The rows of one copy. A multicast halves them, and each half must be whole tiles."""
        rows, step = self.operand.tile[0], 16 if self.multicast else 8
        return max(count for count in range(step, MOST_BOX_ROWS + 1, step) if rows % count == 0)

    @property
    def _box_corners(self) -> list[tuple[int, int]]:
        (rows, width), line = self.operand.tile, self.operand.line
        return list(itertools.product(range(0, rows, self._box_rows), range(0, width, line)))


@dataclasses.dataclass(frozen=True)
class _LinesView:
    """Lets `.at[rows, columns]` index a `LineLoader`'s tile, if the columns are exactly a line."""

    tile: Ref

    @property
    def at(self) -> _LinesView:
        return self

    def __getitem__(self, window: tuple[pl.Slice | slice, pl.Slice]) -> Ref:
        (rows, columns), line = window, self.tile.shape[-1]
        assert columns.size == line, "the plan should have padded this operand"
        return smem.as_tiles(self.tile.at[columns.start // line]).at[rows]


# Optional: a prefetch into L2, while the kernel before this one still runs. See launch.py.


def _prefetch_weights[Work: TilePosition](
    kernel: MatmulKernel[Work], inputs: Inputs[Ref], *_: object
) -> None:
    """Prefetches b for a block's first stages. With few rows in a, b is nearly all that is read."""
    plan, loaders = kernel.plan, kernel.loaders

    def prefetch(loader: TileLoader, array: Ref, work: TilePosition, step: jax.Array) -> None:
        loader.prefetch(in_batch(array, work), loader.corner(work.n, kernel.k_tile(work, step)))

    @pl.when(lax.axis_index(WARPGROUP) == CONSUMERS)
    def _producer() -> None:
        work = plan.scheduler.work_tile(jnp.int32(0))

        @pl.loop(0, min(plan.stages, plan.steps))
        def _each_step(step: jax.Array) -> None:
            prefetch(loaders.b, inputs.b, work, step)
            if loaders.group_scales and inputs.group_scales is not None:
                prefetch(loaders.group_scales, inputs.group_scales, work, step)
