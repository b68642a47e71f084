file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(FILTER sources EXCLUDE REGEX "^(main.cc$|gpu_version|library/)")
eagerpipe_library(eagerpipe_launch launch
  SOURCES ${sources}
  PUBLIC eagerpipe_runtime
  PRIVATE openblas ${CMAKE_DL_LIBS})
target_compile_options(eagerpipe_launch PRIVATE $<$<CONFIG:Release>:-O1>)  # none of it is hot

# For --version. glog's headers have no version, so it is read off its file's name.
file(REAL_PATH ${EAGERPIPE_glog_LIBRARY} glog_file)
string(REGEX MATCH "[0-9][0-9.]*$" glog_version ${glog_file})
target_compile_definitions(eagerpipe_launch PRIVATE
  EAGERPIPE_VERSION="${PROJECT_VERSION}" EAGERPIPE_ABSEIL_VERSION="${absl_VERSION}"
  EAGERPIPE_GLOG_VERSION="${glog_version}"
  EAGERPIPE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, build type $<CONFIG>")
if(EAGERPIPE_HAS_CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_sources(eagerpipe_launch PRIVATE gpu_version.cc)
  target_compile_definitions(eagerpipe_launch PRIVATE EAGERPIPE_CUDA_ARCHITECTURES="${architectures}")
  target_link_libraries(eagerpipe_launch PRIVATE CUDA::cublasLt eagerpipe::cudnn eagerpipe::nccl)
else()
  target_sources(eagerpipe_launch PRIVATE gpu_version_not_built.cc)
endif()

add_executable(eagerpipe main.cc)
target_link_libraries(eagerpipe PRIVATE eagerpipe_launch)
set_target_properties(eagerpipe PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} EXCLUDE_FROM_ALL $<NOT:$<BOOL:${EAGERPIPE_INSTALL}>>)

add_subdirectory(library)
