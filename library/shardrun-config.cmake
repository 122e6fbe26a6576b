include(CMakeFindDependencyMacro)
find_dependency(fmt)
find_dependency(Torch)
include(${CMAKE_CURRENT_LIST_DIR}/shardrun-targets.cmake)
