include(CMakeFindDependencyMacro)
find_dependency(fmt)
find_dependency(Torch)
include(${CMAKE_CURRENT_LIST_DIR}/shardrun-targets.cmake)

# A linker with a sysroot, as conda's has, does not follow the library's own path to gRPC and the rest.
set_property(TARGET shardrun::engine APPEND PROPERTY
  INTERFACE_LINK_OPTIONS "LINKER:-rpath-link,$<TARGET_FILE_DIR:fmt::fmt>")
