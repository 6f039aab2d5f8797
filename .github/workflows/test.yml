name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # a new torch can break a branch that has not changed

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  docs:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make docs PYTHON=python

  test:
    name: ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "torch==2.11.*", python: "3.10" }
          - { torch: "torch==2.13.*", python: "3.11", install: true }
          - { torch: "torch==2.14.*", python: "3.12", lint: true, scatter: true, libraries: true }
          - { torch: "torch", python: "3.13" } # the newest release
    env:
      # The CPU builds are a small download. The CUDA kernels are built by .ci/run.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      TORCH: ${{ matrix.torch }} torchvision
      # Any other skip fails the run.
      EXPECTED_SKIPS: "needs (a GPU|two GPUs|nvcc|torch_scatter)"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install ccache, and clang for the fuzzer
        run: sudo apt-get update && sudo apt-get install -y ccache clang libclang-rt-dev
      - run: make test PYTHON=python TORCH="$TORCH"
      - if: matrix.lint
        run: make lint PYTHON=python TORCH="$TORCH"
      - if: matrix.libraries
        run: make test-libraries PYTHON=python TORCH="$TORCH"
      - if: matrix.libraries
        run: make test-transformers PYTHON=python TORCH="$TORCH"
      - if: matrix.scatter
        run: make test-torch-scatter PYTHON=python TORCH="$TORCH"
        env:
          EXPECTED_SKIPS: "^$"
      - if: matrix.install
        run: make test-install PYTHON=python TORCH="$TORCH"
