cmake_minimum_required(VERSION 3.24)
project(transformer_engine LANGUAGES CXX)

set(NVTE_CUDA_ARCHS "" CACHE STRING "Targets such as 90a;120a;80-ptx. Empty builds host-only.")
option(NVTE_DISABLE_NATIVE_BLOCK_SCALING "Use the decoded product on Blackwell" OFF)
option(NVTE_BUILD_PYTHON "Build the Python binding" OFF)
option(NVTE_BUILD_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

if(NVTE_CUDA_ARCHS)
  # The targets are spelled out as -gencode pairs, since older CMake refuses their suffixes.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
endif()
find_package(Threads REQUIRED)

add_subdirectory(transformer_engine/common)
if(NVTE_BUILD_PYTHON)
  add_subdirectory(transformer_engine/jax/csrc)
endif()

if(NVTE_BUILD_TESTS)
  enable_language(C)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
