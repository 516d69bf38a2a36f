# Expands `all` in NVTE_CUDA_ARCHS and adds missing suffixes, for the nvcc that was found.
# build_tools/archs.py explains the suffixes, and a test keeps the two files alike.
function(nvte_complete_archs)
  set(all 80 89 90 100 110 120)
  set(blackwell_suffix f)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.0)
    list(REMOVE_ITEM all 110)
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    set(blackwell_suffix a)
  endif()

  list(TRANSFORM NVTE_CUDA_ARCHS REPLACE "^all$" "${all}")
  list(TRANSFORM NVTE_CUDA_ARCHS APPEND a REGEX "^90$")
  list(TRANSFORM NVTE_CUDA_ARCHS APPEND ${blackwell_suffix} REGEX "^1[0-9][0-9]$")
  list(REMOVE_DUPLICATES NVTE_CUDA_ARCHS)
  message(STATUS "CUDA targets: ${NVTE_CUDA_ARCHS}")
  set(NVTE_CUDA_ARCHS "${NVTE_CUDA_ARCHS}" PARENT_SCOPE)
endfunction()
