# Lets CMake use the nvcc of NVIDIA's wheels, which looks in lib64/ for a runtime that is in lib/.
find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE)
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
cmake_path(GET nvcc_folder PARENT_PATH nvcc_root)
if(EXISTS "${nvcc_root}/lib/libcudart_static.a" AND NOT EXISTS "${nvcc_root}/lib64")
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${nvcc_root}/lib\"")
endif()
