# What find_package(eagerpipe) reads.
include(CMakeFindDependencyMacro)
find_dependency(MPI COMPONENTS CXX)
include(${CMAKE_CURRENT_LIST_DIR}/eagerpipe-targets.cmake)
