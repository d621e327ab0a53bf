"""Runs the PTX that Mosaic GPU or Triton compiles, on a CPU.

`context.py` is the entry point. A launch is a `Grid` of `Cluster`s of `Block`s of `Warp`s, and each
warp steps through a `Program` that the rules in `isa/` have decoded. `ordering.py` explains how
races are found. A "site" is the Python file and line that an instruction came from.
docs/emulator.md has the emulator's assumptions and limits.
"""
