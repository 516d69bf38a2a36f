# Sourced by the other scripts: `install EXTRA` builds this checkout in place with that extra.
# It uses the active virtual or conda environment, or makes .venv.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

enter_environment() {
  if [ -z "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ]; then
    [ -f .venv/bin/activate ] || "${PYTHON:-python3}" -m venv .venv
    source .venv/bin/activate
  fi
  # The release that the tests run on. Any torch from 2.8 that is already there is kept.
  python -c 'import importlib.util as u; exit(not u.find_spec("torch"))' ||
    python -m pip install torch==2.13.0
}

# Where the build needs an nvcc and finds none, puts that of NVIDIA's wheels into build/. In the
# environment they could displace the CUDA wheels that PyTorch pins.
provide_nvcc() {
  local folder=$PWD/build/nvcc wheels
  wheels=$(python -m build_tools.toolkit)
  if [ -n "$wheels" ]; then
    export CUDACXX=$folder/nvidia/cu13/bin/nvcc
    [ -x "$CUDACXX" ] || python -m pip install --quiet --upgrade --target "$folder" "$wheels"
  fi
}

install() {
  enter_environment
  provide_nvcc
  echo "Building transformer_engine; with CUDA this takes a few minutes."
  python -m pip install --quiet "setuptools>=77" "pybind11>=2.13" "cmake>=3.24" ninja
  # A lasting build folder makes the next build incremental, and holds the C++ tests.
  export NVTE_BUILD_DIR="${NVTE_BUILD_DIR:-$PWD/build/core}"
  python -m pip install --quiet --no-build-isolation --editable ".[$1]"
}
