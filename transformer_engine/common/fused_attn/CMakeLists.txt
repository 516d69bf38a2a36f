# Fused attention. The SM120 kernels need TMA and setmaxnreg, so only some targets get them.

# The table of instantiations: each type at each head size, smallest first. sm120/traits.h has the
# tiles of each size.
set(types Float16 BFloat16)
set(widths 64 96 128 160)

target_sources(transformer_engine PRIVATE fused_attn.cpp quantized_attn.cpp request.cpp)
target_sources(transformer_engine PRIVATE nvfp4/not_built.cpp sm90/fp8_not_built.cpp)

set(archs ${NVTE_CUDA_ARCHS})
list(FILTER archs INCLUDE REGEX "^(90a|12[0-9][af])$")
if(NOT archs)
  target_sources(transformer_engine PRIVATE not_built.cpp)
  return()
endif()

set(generated "")
set(rows "")
foreach(type IN LISTS types)
  foreach(width IN LISTS widths)
    configure_file(sm120/instance.cu.in sm120_${type}_${width}.cu @ONLY)
    list(APPEND generated ${CMAKE_CURRENT_BINARY_DIR}/sm120_${type}_${width}.cu)
    string(APPEND rows "sm120::built_kernels<kNVTE${type}, ${width}>(),\n")
  endforeach()
endforeach()
file(CONFIGURE OUTPUT kernels.inc CONTENT "${rows}")

add_library(attention_kernels OBJECT blocks.cu launch.cu tensor_map.cu ${generated})
target_include_directories(attention_kernels PRIVATE .. ../include ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(attention_kernels PRIVATE NVTE_BUILDING_CORE)
set_target_properties(attention_kernels PROPERTIES
    POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
list(TRANSFORM archs REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1")
target_compile_options(attention_kernels PRIVATE ${archs} -diag-suppress=1675)
target_sources(transformer_engine PRIVATE $<TARGET_OBJECTS:attention_kernels>)
