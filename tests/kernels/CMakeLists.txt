shardrun_test(kernels LABEL unit SOURCES instruction_sets_test.cpp LIBRARIES shardrun::kernels)

add_test(NAME InstructionSets.ObjectsExportOnlyTheirTable
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:shardrun_cpu_loops>"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)
set_tests_properties(InstructionSets.ObjectsExportOnlyTheirTable PROPERTIES LABELS unit)
