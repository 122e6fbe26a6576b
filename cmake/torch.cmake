# Defines shardrun::torch: LibTorch, from conda-forge or a pip wheel.
find_package(Torch REQUIRED)

add_library(shardrun_torch INTERFACE)
add_library(shardrun::torch ALIAS shardrun_torch)
target_link_libraries(shardrun_torch INTERFACE torch)
# Makes LibTorch's own headers include single operators, not all of them.
target_compile_definitions(shardrun_torch INTERFACE AT_PER_OPERATOR_HEADERS)

# at::parallel_for is a template, and runs on one thread unless its caller is compiled with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(shardrun_torch INTERFACE OpenMP::OpenMP_CXX)
