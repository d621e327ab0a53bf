"""The memory-bound ops: softmax, cross entropy, the norms, sums, maxima and elementwise functions.

api          The public functions, their argument checks and their gradient rules
ops          `RowOp`, which describes what an op computes, and each op's description
geometry     The config, and how it divides a matrix among blocks and threads
kernel       The one kernel, which runs any `RowOp` on every generation
search       The candidate configs, and the choice among them
primitives   Rewrites a user's elementwise function in what Mosaic GPU can lower
reference    The same ops in XLA's own operations
"""
