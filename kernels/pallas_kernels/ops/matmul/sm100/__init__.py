"""The matmul on `tcgen05`, for data-centre Blackwell.

It computes the transposed matmul: b is the MMA's left operand, so a lane of tensor memory holds one
column of the result. Thus m may be small, converted weights can come from tensor memory, and the
threads of a warp store neighbouring values with no pass through shared memory.
"""
