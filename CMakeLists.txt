cmake_minimum_required(VERSION 3.25)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")

project(shardrun VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDRUN_CUDA "Build the CUDA kernels and NCCL collectives" OFF)
option(SHARDRUN_ENGINE_ONLY "Build only what needs no more than LibTorch and header-only libraries" OFF)
option(SHARDRUN_TESTS "Build the tests" ON)

include(cmake/toolchain.cmake)
include(cmake/torch.cmake)
include(cmake/targets.cmake)

add_subdirectory(kernels)
add_subdirectory(runtime)
if(NOT SHARDRUN_ENGINE_ONLY)
  add_custom_target(programs)
  add_subdirectory(proto)
  add_subdirectory(launcher)
  add_subdirectory(worker)
endif()
if(SHARDRUN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
