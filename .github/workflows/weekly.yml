name: Newest JAX, and every test

on:
  schedule:
    - cron: "43 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: uv sync
      # Past the bound in pyproject.toml, to learn early what the next release breaks.
      - run: uv pip install --upgrade jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt
      - run: uv run --no-sync pytest

  all:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        form: [--all, --oldest]
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: bash .ci/run ${{ matrix.form }}
