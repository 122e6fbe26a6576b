shardrun_test(kernels LABEL unit SOURCES instruction_sets_test.cpp quantised_test.cpp LIBRARIES shardrun::kernels)

add_test(NAME InstructionSets.ObjectsExportOnlyTheirTable
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:shardrun_cpu_loops>"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)
set_tests_properties(InstructionSets.ObjectsExportOnlyTheirTable PROPERTIES LABELS unit)

add_subdirectory(on_host)
shardrun_test(cuda_on_host LABEL unit SOURCES cuda_kernels_test.cpp on_host_test.cpp
  LIBRARIES cuda_on_host_objects shardrun::kernels)

# So that the programs in tests/bin find the CUDA module as those in bin do.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
file(CREATE_LINK ../../lib/shardrun ${PROJECT_BINARY_DIR}/tests/lib/shardrun SYMBOLIC)
