"""What `tcgen05` kernels are built from. They run on data-centre Blackwell only.

Pallas's own `tcgen05_mma` has no tf32, and its copies take only whole tiles. So these blocks are
written for one thread, as those of `sm80` are, and run inside `sm80.compat.per_thread`.
"""
