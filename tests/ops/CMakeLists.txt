# One program, run once for each instruction set and again for the GPU. Loading LibTorch takes longer than
# most of these tests, so they do not get a process each.
add_executable(ops_test attention_test.cpp cross_entropy_test.cpp flat_test.cpp gpu_support_test.cpp matmul_test.cpp
  tokens_test.cpp update_test.cpp)
target_link_libraries(ops_test PRIVATE shardrun::ops shardrun::update GTest::gmock_main)
target_compile_options(ops_test PRIVATE -O0)
set_target_properties(ops_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

function(add_ops_run name filter)
  add_test(NAME ${name} COMMAND ops_test --gtest_filter=${filter})
  # The fixture skips all of a run's tests or none. GoogleTest exits 0 when a filter or a flag is wrong.
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]"
    FAIL_REGULAR_EXPRESSION "Running 0 tests|This program contains tests" ${ARGN})
endfunction()

foreach(isa portable avx2 avx512 avx512bf16)
  add_ops_run(Ops.${isa} "*/cpu" LABELS unit ENVIRONMENT "SHARDRUN_CPU_ISA=${isa}")
endforeach()
foreach(suite Convert Accumulate Update CrossEntropy Tokens SelfCheck)
  add_ops_run(${suite}.cuda "${suite}.*/cuda" LABELS gpu)
endforeach()
add_ops_run(Matmul.library "Matmul.*/cpu" LABELS unit ENVIRONMENT SHARDRUN_CPU_PRODUCTS=library)
add_ops_run(Matmul.cuda "Matmul.*/cuda" LABELS gpu)
add_ops_run(TorchOnGpu "TorchOnGpu.*" LABELS unit)
