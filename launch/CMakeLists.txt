add_compile_options($<$<CONFIG:Release>:-O1>)  # none of it is hot

eagerpipe_library(eagerpipe_flags launch/flags SOURCES *.cc megatron/*.cc PUBLIC eagerpipe_runtime)
eagerpipe_library(eagerpipe_console launch/console PUBLIC eagerpipe_runtime)
eagerpipe_library(eagerpipe_process launch/process
  EXCLUDE ^gpu_version
  PUBLIC eagerpipe_flags
  PRIVATE openblas ${CMAKE_DL_LIBS})
eagerpipe_library(eagerpipe_commands launch/commands PUBLIC eagerpipe_console eagerpipe_process)

# All of the above.
add_library(eagerpipe_launch INTERFACE)
target_link_libraries(eagerpipe_launch INTERFACE eagerpipe_commands)

# For --version. glog's headers have no version, so it is read off its file's name.
file(REAL_PATH ${EAGERPIPE_glog_LIBRARY} glog_file)
string(REGEX MATCH "[0-9][0-9.]*$" glog_version ${glog_file})
target_compile_definitions(eagerpipe_process PRIVATE
  EAGERPIPE_VERSION="${PROJECT_VERSION}" EAGERPIPE_ABSEIL_VERSION="${absl_VERSION}"
  EAGERPIPE_GLOG_VERSION="${glog_version}"
  EAGERPIPE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, build type $<CONFIG>")
if(EAGERPIPE_HAS_CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_sources(eagerpipe_process PRIVATE process/gpu_version.cc)
  target_compile_definitions(eagerpipe_process PRIVATE EAGERPIPE_CUDA_ARCHITECTURES="${architectures}")
  target_link_libraries(eagerpipe_process PRIVATE CUDA::cublasLt eagerpipe::cudnn eagerpipe::nccl)
else()
  target_sources(eagerpipe_process PRIVATE process/gpu_version_not_built.cc)
endif()

add_executable(eagerpipe main.cc)
target_link_libraries(eagerpipe PRIVATE eagerpipe_launch)
set_target_properties(eagerpipe PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} EXCLUDE_FROM_ALL $<NOT:$<BOOL:${EAGERPIPE_INSTALL}>>)

add_subdirectory(library)
