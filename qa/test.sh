#!/usr/bin/env bash
# Installs, then runs the C++ and Python tests. Those that need a GPU skip without one.
# GoogleTest comes from the system if it is there, and from GitHub if not. Arguments go to pytest.
# EXTRAS=clients,jax also installs accelerate and the others, and JAX; without them their tests skip.
set -euo pipefail
source "$(dirname "$0")/install.sh"

if [ ! -d /usr/include/gtest ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq && apt-get install -y -qq libgtest-dev
fi
NVTE_BUILD_TESTS=1 install "test${EXTRAS:+,$EXTRAS}"

# The C++ tests load no framework, so they are told where the cuBLASLt of NVIDIA's wheels is.
cublaslt=$(python -c '
from transformer_engine.common import cublaslt, library
print(cublaslt.find_in_wheels(library.core.cuda_driver_version()) or "")')
NVTE_CUBLASLT_LIBRARY="${NVTE_CUBLASLT_LIBRARY:-$cublaslt}" \
  ctest --test-dir "$NVTE_BUILD_DIR" --output-on-failure --no-tests=error --parallel 2
OMP_NUM_THREADS=1 python -m pytest -q -n auto --maxprocesses 8 --dist worksteal "$@"
