name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

concurrency:
  group: nightly
  cancel-in-progress: false

permissions:
  contents: read

jobs:
  compile:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      BENCH_FLAGS: ${{ vars.BENCH_FLAGS }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: |
          read -ra flags <<<"$BENCH_FLAGS"
          uv run python -m pallas_bench.main --suite=all --weights=random --mode=inspect "${flags[@]}"

  cpu:
    needs: compile
    if: vars.CPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, cpu]
    timeout-minutes: 120
    env:
      BENCH_FLAGS: ${{ vars.BENCH_FLAGS }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: .ci/bench nightly-cpu --suite=sweep --device=cpu --max_time=2
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: run-nightly-cpu
          path: runs/*.sha_*

  gpu:
    needs: compile
    if: vars.NVIDIA_RUNNER == 'true'
    runs-on: [self-hosted, linux, nvidia]
    timeout-minutes: 120
    env:
      UV_RUN_ARGS: --extra cuda
      BENCH_FLAGS: ${{ vars.BENCH_FLAGS }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: .ci/bench nightly-nvidia --suite=sweep --device=gpu
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: run-nightly-nvidia
          path: runs/*.sha_*

  publish:
    needs: [cpu, gpu]
    # A run that failed its gate is published too.
    if: ${{ !cancelled() && (needs.cpu.result != 'skipped' || needs.gpu.result != 'skipped') }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      UPLOAD_URL: ${{ vars.UPLOAD_URL }}
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - uses: actions/download-artifact@v7
        with:
          pattern: run-*
          path: saved
      - uses: google-github-actions/auth@v3
        if: startsWith(vars.UPLOAD_URL, 'gs://')
        with:
          credentials_json: ${{ secrets.GOOGLE_CREDENTIALS }}
      - run: |
          shopt -s globstar
          uv run --with gcsfs --with s3fs python -m pallas_bench.report saved/**/results.json \
            --logdir=history ${UPLOAD_URL:+"--upload=$UPLOAD_URL"}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: tensorboard
          path: history
