# The handlers that XLA calls. They need neither Python nor JAX to build.
add_library(xla_ffi MODULE handlers.cpp)
target_include_directories(xla_ffi PRIVATE ../../common)
target_link_libraries(xla_ffi PRIVATE transformer_engine)
set_target_properties(xla_ffi PROPERTIES PREFIX ""
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
install(TARGETS xla_ffi LIBRARY DESTINATION .)
