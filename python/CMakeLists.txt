find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${SHARDRUN_PYTORCH}/lib)
if(NOT Python_Development.Module_FOUND OR NOT TORCH_PYTHON_LIBRARY)
  message(STATUS "Leaving out the Python module, which needs Python's headers and PyTorch")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/shardrun)

set(SHARDRUN_PYTHON_HEADERS "" CACHE STRING "The folders include/python3.X of the Pythons to build for, if not the one found")
if(NOT SHARDRUN_PYTHON_HEADERS)
  set(SHARDRUN_PYTHON_HEADERS ${Python_INCLUDE_DIRS})
endif()
file(RELATIVE_PATH to_libraries /${SHARDRUN_PYTHON_INSTALL_DIR}/shardrun /lib)

foreach(headers ${SHARDRUN_PYTHON_HEADERS})
  string(REGEX REPLACE ".*python3\\." 3 version ${headers})
  set(module shardrun_native_${version})
  list(APPEND modules ${module})
  # pybind11 must be the one that PyTorch was built with, and lies among its headers.
  add_library(${module} MODULE binding.cpp)
  target_include_directories(${module} SYSTEM BEFORE PRIVATE ${headers})
  target_link_libraries(${module} PRIVATE shardrun::engine ${TORCH_PYTHON_LIBRARY})
  # It only passes calls on.
  target_compile_options(${module} PRIVATE -O1)
  set_target_properties(${module} PROPERTIES PREFIX "" OUTPUT_NAME _native.cpython-${version}-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu
    LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH "$ORIGIN/${to_libraries};$ORIGIN/../../lib")
endforeach()

# A new file changes the folder, and so has the build configured again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/shardrun)
file(GLOB sources shardrun/*.py shardrun/*.pyi shardrun/py.typed)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  add_custom_command(OUTPUT ${package}/${name} DEPENDS ${source}
    COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${name} COMMENT "Copying shardrun/${name}")
  list(APPEND copies ${package}/${name})
endforeach()
add_custom_target(python ALL DEPENDS ${modules} ${copies})

install(TARGETS ${modules} LIBRARY DESTINATION ${SHARDRUN_PYTHON_INSTALL_DIR}/shardrun)
install(FILES ${sources} DESTINATION ${SHARDRUN_PYTHON_INSTALL_DIR}/shardrun)
