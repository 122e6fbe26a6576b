# Defines shardrun::torch: LibTorch, from conda-forge or a pip wheel.
find_package(Torch REQUIRED)

if(SHARDRUN_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  # Debian 12's CMake is one patch too old to know the flag.
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
endif()

add_library(shardrun_torch INTERFACE)
add_library(shardrun::torch ALIAS shardrun_torch)
target_link_libraries(shardrun_torch INTERFACE torch)
# Makes LibTorch's own headers include single operators, not all of them.
target_compile_definitions(shardrun_torch INTERFACE AT_PER_OPERATOR_HEADERS)

# at::parallel_for is a template, and runs on one thread unless its caller is compiled with OpenMP.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(shardrun_torch INTERFACE OpenMP::OpenMP_CXX)
