# See Note [An optimizer is one file]. A new file changes the folder's time, and so runs CMake again. With the glob's
# own CONFIGURE_DEPENDS, `ninja -n` would always find work, and the scripts could not stay silent.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR})
file(GLOB headers RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} [a-z]*.h)
# Those that config::OptimizerKind names come first, and in its order.
list(PREPEND headers adam.h lamb.h lion.h adagrad.h sgd.h)
list(REMOVE_DUPLICATES headers)
foreach(header ${headers})
  # sign_sgd.h defines SignSgd.
  set(struct "")
  string(REGEX MATCHALL "[^_.]+[_.]" words ${header})
  foreach(word ${words})
    string(REGEX MATCH "(.)(.*)." word ${word})
    string(TOUPPER ${CMAKE_MATCH_1} initial)
    string(APPEND struct ${initial}${CMAKE_MATCH_2})
  endforeach()
  string(APPEND includes "#include \"kernels/optimizers/${header}\"\n")
  string(APPEND visits "  visit(${struct}{});\n")
endforeach()
file(CONFIGURE OUTPUT list/optimizer_list.h CONTENT "#pragma once\n${includes}\nnamespace shardrun::kernels {
template <typename Visit>\nvoid for_each_formula(Visit visit) {\n${visits}}\n}\n")

# Only the sources that include base/formulas.h link this, so a new optimizer rebuilds little.
add_library(shardrun_optimizer_list INTERFACE)
target_include_directories(shardrun_optimizer_list INTERFACE ${CMAKE_CURRENT_BINARY_DIR}/list)

shardrun_library(optimizers SOURCES base/registry.cpp PRIVATE shardrun_optimizer_list)
