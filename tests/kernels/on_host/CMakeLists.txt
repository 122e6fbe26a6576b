# See Note [CUDA on the host].
add_library(cuda_on_host_headers INTERFACE)
target_include_directories(cuda_on_host_headers BEFORE INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR})
# A misaligned access traps, as on a GPU. The other sanitizers cannot follow the fibers.
target_compile_options(cuda_on_host_headers INTERFACE
  -fno-sanitize=all -fsanitize=alignment -fsanitize-undefined-trap-on-error -fno-strict-aliasing -ffp-contract=off
  -Wno-unknown-pragmas $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

add_library(cuda_on_host_objects OBJECT accesses.cpp blocks.cpp runtime.cpp sources.cpp)
set_target_properties(cuda_on_host_objects PROPERTIES UNITY_BUILD OFF CXX_VISIBILITY_PRESET hidden)
target_link_libraries(cuda_on_host_objects PUBLIC cuda_on_host_headers Threads::Threads PRIVATE shardrun_optimizer_list)
target_compile_options(cuda_on_host_objects PRIVATE -O1 -UNDEBUG)

add_library(cuda_on_host MODULE)
target_link_libraries(cuda_on_host PRIVATE cuda_on_host_objects)
set_target_properties(cuda_on_host PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
