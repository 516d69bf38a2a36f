name: Wheels
on:
  workflow_dispatch:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
        cuda: ["12", "13"]
        # A wheel needs at least the glibc that it was built with.
        os: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # For CUDA 13 the build fetches NVIDIA's compiler wheels. 12.9 is the first with family targets.
      - if: matrix.cuda == '12'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the compiler of CUDA 12
        if: matrix.cuda == '12'
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/cuda" --override-channels \
            --channel conda-forge cuda-nvcc-impl=12.9 cuda-cudart-static=12.9
          echo "CUDACXX=$RUNNER_TEMP/cuda/bin/nvcc" >>"$GITHUB_ENV"
      - run: python -m pip install build nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
      - run: python -m build_tools.release
      - run: python -m qa.check_install dist/*.whl
        env:
          NVTE_CUDA_ARCHS: all
      - uses: actions/upload-artifact@v4
        with:
          name: cuda${{ matrix.cuda }}-python${{ matrix.python }}-${{ runner.arch }}
          path: dist

  from-source:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install build uv
      - run: python -m qa.check_install sdist git --uv
