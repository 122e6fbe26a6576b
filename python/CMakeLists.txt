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
  add_library(${module} MODULE binding.cpp profiler_inputs.cpp)
  target_include_directories(${module} SYSTEM BEFORE PRIVATE ${headers})
  target_link_libraries(${module} PRIVATE shardrun::engine ${TORCH_PYTHON_LIBRARY} ${CMAKE_DL_LIBS})
  # It only passes calls on.
  target_compile_options(${module} PRIVATE -O1)
  set_target_properties(${module} PROPERTIES PREFIX "" OUTPUT_NAME _native.cpython-${version}-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu
    LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH "$ORIGIN/${to_libraries};$ORIGIN/../../lib")
endforeach()

set(source_dir ${CMAKE_CURRENT_SOURCE_DIR}/shardrun)
file(GLOB_RECURSE names RELATIVE ${source_dir} shardrun/*.py shardrun/*.pyi shardrun/py.typed shardrun/facade/*)
list(FILTER names EXCLUDE REGEX "__pycache__")
list(REMOVE_DUPLICATES names)
foreach(name ${names})
  cmake_path(GET name PARENT_PATH folder)
  cmake_path(APPEND source_dir ${folder} OUTPUT_VARIABLE folder)
  list(APPEND folders ${folder})
  add_custom_command(OUTPUT ${package}/${name} DEPENDS ${source_dir}/${name}
    COMMAND ${CMAKE_COMMAND} -E copy ${source_dir}/${name} ${package}/${name} COMMENT "Copying shardrun/${name}")
  list(APPEND copies ${package}/${name})
endforeach()
# A new file changes its folder, and so has the build configured again.
list(TRANSFORM folders REPLACE "/$" "")
list(APPEND folders ${source_dir}/facade)
list(REMOVE_DUPLICATES folders)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folders})
add_custom_target(python ALL DEPENDS ${modules} ${copies})
if(TARGET shardrun_python_worker)
  add_dependencies(python shardrun_python_worker)
endif()

install(TARGETS ${modules} LIBRARY DESTINATION ${SHARDRUN_PYTHON_INSTALL_DIR}/shardrun)
install(DIRECTORY shardrun DESTINATION ${SHARDRUN_PYTHON_INSTALL_DIR} USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE)
