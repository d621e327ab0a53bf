"""What reading JAX's tests has established, for `jax_tests.py` to count by.

A hazard counts as confirmed only if its method is listed under a cause, and its report matches that
cause's pattern. A model wrote the list, from the tests' kernels, their PTX and the ISA's text.
Add a method only after checking its kernel against that text.
"""

from typing import NamedTuple


class Cause(NamedTuple):
    title: str
    pattern: str
    methods: list[str]


CONFIRMED = [
    Cause(
        "A write, then a copy, with no proxy fence",
        r"fence in .* which warp \d+ of .* writes at",
        [
            "test_async_copy_sparse_metadata_smem_to_tmem_warp_semantics",
            "test_copy_gmem_to_smem_predicate",
            "test_get_swap_with_swizzle_transform",
            "test_get_swap_with_transforms",
            "test_no_output",
            "test_warp_specialized_smem_slice",
            "test_warp_specialized_tmem_slice",
        ],
    ),
    Cause(
        "A read, then a refill, with no proxy fence",
        r"fence in .* a TMA load .*writes .* which warp \d+ of .* reads at",
        [
            "test_copy_gmem_to_smem_dynamic_slice",
            "test_copy_gmem_to_smem_squeeze",
            # These do so in their cases with `manual_consumed_barriers`.
            "test_pipeline_with_manual_allocation",
            "test_pipelined_copy",
            "test_pipelined_pipeline",
        ],
    ),
    Cause(
        "A block exits while its shared memory is in use",
        r"race in .* exits without waiting",
        [
            "test_cluster_ref_read",
            "test_loading_from_ref_union_works",
            "test_smem_aliasing_refunions_in_wg_semantics_can_have_distinct_transforms",
            "test_smem_aliasing_works_basic",
            "test_smem_aliasing_works_with_subbyte_dtypes",
            "test_smem_gmem_transposed_copies",
        ],
    ),
    Cause(
        "A copy's buffer is used with no wait for the copy",
        r"race in .* which (a TMA store|a `tcgen05.cp`|an asynchronous copy)",
        [
            "test_carry_accumulate",
            "test_collective_scaled_matmul",
            "test_tmem_alloc_within_warp_map",
        ],
    ),
    Cause(
        "Two unordered writes of different values",
        r"race in .* writes .* which .* writes at",
        ["test_cluster_launch_control", "test_get_global_in_and_outside_control_flow"],
    ),
    Cause(
        "Part of an output is undefined",
        r"are never written|which nothing has written",
        [
            "test_add_one_grid_pipelined_sequential_invariant_output",
            "test_async_prefetch",
            "test_copy_gmem_to_smem",
            "test_copy_gmem_to_smem_with_multiple_gmem_indexers",
            "test_copy_smem_to_gmem",
            "test_copy_smem_to_gmem_with_multiple_gmem_indexers",
            "test_emit_with_dynamic_grid_smaller_than_concurrent_steps",
            "test_emit_with_grid_invariant_output",
        ],
    ),
]

# Here the confirmed race itself gives a wrong value: a failed answer overwrites a granted one.
WRONG_IF_WAIVED = ["test_cluster_launch_control"]

# These only lower a kernel or expect an error, so they would launch nothing even if they passed.
NEVER_LAUNCH = [
    "test_dump_layout_inference",
    "test_errors_when_closing_over_array",
    "test_export_succeeds",
    "test_lower_with_abstract_mesh",
    "test_lowering",
    "test_transposed_tmem_ref_raises",
]
