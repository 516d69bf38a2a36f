name: CPU tests
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read

jobs:
  host:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, python: "3.10", extras: ""} # JAX needs 3.11
          - {os: ubuntu-24.04, python: "3.13", extras: jax}
          - {os: ubuntu-24.04-arm, python: "3.12", extras: jax}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      EXTRAS: ${{ matrix.extras }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: qa/test.sh

  full:
    name: With CUDA's compiler and the clients
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
