# See Note [One instruction set per object].
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} --extern-only --defined-only --demangle ${object}
    OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  # AddressSanitizer adds a byte of data beside each global.
  string(REGEX REPLACE "[0-9a-f]+ B __odr_asan[^\n]*\n" "" symbols "${symbols}")
  if(NOT symbols MATCHES "^([0-9a-f]+ [DR] shardrun::kernels::cpu::k[A-Za-z0-9]+\n)+$")
    message(FATAL_ERROR "${object} must export its tables and nothing else, but has:\n${symbols}")
  endif()
endforeach()
