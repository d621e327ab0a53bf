"""Thread code: a small language for one CUDA thread's program, inside a Pallas kernel.

A Pallas kernel is written for a warpgroup of 128 threads, on whole arrays. That cannot express
`mma.sync` tiles that warps share in two dimensions, `cp.async`, or one warp's role in a `tcgen05`
pipeline. So the Ampere and Blackwell main loops are thread code: Python functions on `Register`s,
each of whose operations emits a scalar instruction or some inline PTX. `per_thread` runs such a
function in every thread. Here, each thread copies 16 bytes from one ref to another:

    def copy(source: GlobalArray, target: GlobalArray) -> None:
        offset = (thread() * 16).wide()
        words = load_words("global", source + offset, 0, 4)
        store_words("global", target + offset, 0, words)
    per_thread(copy, source_ref, target_ref, writes=[target_ref])

Python's `for` and `if` run while the kernel is compiled, so they unroll. `loop` and `when` are the
control flow that runs on the card.

    registers      `Register`, control flow, inline PTX, and `per_thread`
    instructions   The PTX of Ampere and Hopper: `mma.sync`, copies, barriers and conversions
    tcgen05        The PTX of Blackwell's tensor cores and tensor memory
    tiles          Swizzled tiles in shared memory, and the `mma.sync` operands that they hold
    pipelines      The multi-stage main loop, its loaders, and a cursor for rings of buffers
"""
