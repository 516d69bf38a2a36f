#!/usr/bin/env bash
# Builds the host core, XLA's handlers and the C++ tests for Windows with MinGW, and checks what
# the DLLs export. With Wine it also runs the tests. This shows a 32-bit `long`, GCC's extensions,
# missing exports and the loading of DLLs; it says nothing about MSVC or CUDA.
# Needs Debian's g++-mingw-w64-x86-64-posix and googletest, and perhaps wine.
set -euo pipefail
cd "$(dirname "$0")/.."
compiler=x86_64-w64-mingw32-g++-posix
if ! command -v $compiler >/dev/null || [ ! -d /usr/src/googletest ]; then
  echo "error: apt-get install g++-mingw-w64-x86-64-posix googletest" >&2
  exit 2
fi

cmake --preset mingw -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest \
  --log-level=WARNING -Wno-deprecated
cmake --build --preset mingw

# compare FILE EXPECTED: the DLL exports exactly these names.
compare() {
  x86_64-w64-mingw32-objdump -p "$1" |
    sed -n '/^\[Ordinal\/Name Pointer\] Table/,/^$/s/^\t\[.*\] //p' | sort |
    diff - <(sort <<<"$2")
  echo "$1 exports exactly its $(wc -l <<<"$2") functions"
}
headers=(transformer_engine/common/include/transformer_engine/*.h)
compare build/mingw/bin/libtransformer_engine.dll "$(grep -ohP 'nvte_\w+(?=\()' "${headers[@]}")"
compare build/mingw/transformer_engine/jax/csrc/xla_ffi.dll \
  "$(grep -oP '\bte_\w+(?=\(xla::CallFrame)' transformer_engine/jax/csrc/handlers.cpp)"

if ! command -v wine >/dev/null; then
  echo "Wine is not installed, so the programs were built but not run."
  exit
fi
for runtime in libstdc++-6.dll libgcc_s_seh-1.dll libwinpthread-1.dll; do
  cp "$($compiler -print-file-name=$runtime)" build/mingw/bin
done
export WINEPREFIX=$PWD/build/mingw/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
wine build/mingw/bin/c_api_example.exe
wine build/mingw/bin/test_core.exe --gtest_brief=1
