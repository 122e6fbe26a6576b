add_subdirectory(optimizers)

# See Note [Shared formulas] and Note [One instruction set per object].
set(instruction_sets cpu/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets cpu/avx2.cpp cpu/avx512.cpp)
  set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS -march=x86-64-v3)
  set_source_files_properties(cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS -march=x86-64-v4)
endif()
add_library(shardrun_cpu_loops OBJECT ${instruction_sets})
set_target_properties(shardrun_cpu_loops PROPERTIES UNITY_BUILD OFF)
target_link_libraries(shardrun_cpu_loops PRIVATE shardrun_options shardrun_optimizer_list)
target_compile_options(shardrun_cpu_loops PRIVATE -O3 -ffp-contract=off -fno-math-errno)

shardrun_library(kernels SOURCES cpu/kernels.cpp $<TARGET_OBJECTS:shardrun_cpu_loops> PUBLIC shardrun::optimizers)

if(SHARDRUN_CUDA)
  add_subdirectory(cuda)
endif()
