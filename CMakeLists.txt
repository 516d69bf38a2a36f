cmake_minimum_required(VERSION 3.24)
# Before project(), which would choose Debug for MSVC.
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug")
project(transformer_engine LANGUAGES CXX)

set(NVTE_CUDA_ARCHS "" CACHE STRING "Targets such as 90;120;80-ptx, or all. Empty is host-only.")
option(NVTE_DISABLE_NATIVE_BLOCK_SCALING "Use the decoded product on Blackwell" OFF)
option(NVTE_BUILD_PYTHON "Build the Python binding" OFF)
option(NVTE_BUILD_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)  # as a parent project may leave it; the kernels would be far slower
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

foreach(arch IN LISTS NVTE_CUDA_ARCHS)
  if(NOT arch MATCHES "^(all|8[0-9]|90a?|1[0-9][0-9][af]?|[0-9]+-ptx)$")
    message(FATAL_ERROR
        "NVTE_CUDA_ARCHS holds '${arch}'; expected all, or entries such as 90, 120f or 80-ptx")
  endif()
endforeach()

if(NVTE_CUDA_ARCHS)
  # The targets are spelled out as -gencode pairs, since older CMake refuses their suffixes.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  include(build_tools/cmake/nvcc_wheels.cmake)
  enable_language(CUDA)
  include(build_tools/cmake/archs.cmake)
  nvte_complete_archs()
endif()
find_package(Threads REQUIRED)
include(build_tools/cmake/flags.cmake)

if(WIN32)
  # A program finds its DLLs only in its own folder, or on the PATH.
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

add_subdirectory(transformer_engine/common)
if(NVTE_BUILD_PYTHON OR NVTE_BUILD_TESTS)
  add_subdirectory(transformer_engine/jax/csrc)
endif()

if(NVTE_BUILD_TESTS)
  enable_language(C)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples/c_api)
endif()
