name: Windows
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read

jobs:
  msvc:
    runs-on: windows-2022
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: ilammy/msvc-dev-cmd@v1
      - run: python -m pip install cmake ninja nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
      - run: cmake --preset windows-host
      - run: cmake --build --preset windows-host
      - run: ctest --preset windows-host
      - name: Build an SM120 wheel with NVIDIA's compiler wheels
        run: python -m pip wheel --verbose --no-deps --wheel-dir dist .
        env:
          NVTE_CUDA_ARCHS: "120"
      - run: python -m qa.check_install (Get-Item dist/*.whl)
        env:
          NVTE_CUDA_ARCHS: "120"
      - run: python -m zipfile --extract (Get-Item dist/*.whl) unpacked
      - run: python -m qa.check_sass unpacked/transformer_engine/common/transformer_engine.dll --exactly 120f

  mingw:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            g++-mingw-w64-x86-64-posix googletest ninja-build wine wine64
      - run: qa/cross_compile.sh
