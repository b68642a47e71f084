eagerpipe_library(eagerpipe_device kernels/device
  EXCLUDE "^cuda_|not_built"
  PUBLIC eagerpipe_base glog Threads::Threads)

eagerpipe_library(eagerpipe_kernels kernels
  SOURCES *.cc cpu/*.cc cuda/workspace_limits.cc
  PUBLIC eagerpipe_device
  PRIVATE openblas OpenMP::OpenMP_CXX)
target_compile_options(eagerpipe_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno>)

if(NOT EAGERPIPE_HAS_CUDA)
  target_sources(eagerpipe_device PRIVATE device/gpu_not_built.cc)
  target_sources(eagerpipe_kernels PRIVATE cuda/not_built.cc)
  return()
endif()

target_sources(eagerpipe_device PRIVATE device/cuda_device.cc)
target_link_libraries(eagerpipe_device PUBLIC CUDA::cudart PRIVATE ${CMAKE_DL_LIBS})

# Each has a `ToStatus` for its vendor's codes, which would hide the others.
set(vendor_sources cuda/vendor/cublas_matmul.cc cuda/vendor/cudnn_attention.cc)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS cuda/*.cu)
list(FILTER kernel_sources EXCLUDE REGEX /vendor/cutlass/instances/)
# nvcc reads its headers anew for every file and architecture, and CMake before 3.31 joins no CUDA files.
if(CMAKE_UNITY_BUILD)
  list(TRANSFORM kernel_sources REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  string(JOIN "" includes ${includes})
  set(kernel_sources ${CMAKE_CURRENT_BINARY_DIR}/all_kernels.cu)
  file(CONFIGURE OUTPUT ${kernel_sources} CONTENT "${includes}")
endif()
file(GLOB host_sources CONFIGURE_DEPENDS cuda/vendor/*.cc)
target_sources(eagerpipe_kernels PRIVATE cuda/cuda_ops.cc ${host_sources} ${kernel_sources})
target_link_libraries(eagerpipe_kernels PRIVATE CUDA::cublasLt CUDA::nvrtc eagerpipe::cudnn ${CMAKE_DL_LIBS})
set_source_files_properties(${vendor_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# cudnn-frontend only describes graphs, and takes minutes to optimise.
set_source_files_properties(cuda/vendor/cudnn_attention.cc PROPERTIES COMPILE_OPTIONS -O1)

# Each CUDA file names its own architectures. Our kernels use nothing that is newer than Hopper.
set_target_properties(eagerpipe_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
eagerpipe_architecture_options(options 90 ${CMAKE_CUDA_ARCHITECTURES})
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "${options}")

# Adds a file of CUTLASS's kernels, with these options. It has an object to itself, which a link with the emulator
# leaves out.
function(add_cutlass_instances name)
  set(source cuda/vendor/cutlass/instances/${name})
  target_sources(eagerpipe_kernels PRIVATE ${source})
  # An assertion would serialise wgmma.
  set(options -DNDEBUG --expt-relaxed-constexpr ${ARGN})
  set_source_files_properties(${source} PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endfunction()

target_link_libraries(eagerpipe_kernels PRIVATE eagerpipe::cutlass)
set(since_ampere ${CMAKE_CUDA_ARCHITECTURES} 80-virtual)
list(FILTER since_ampere EXCLUDE REGEX "^[1-7][0-9](-|$)")
eagerpipe_architecture_options(options 80 ${since_ampere})
add_cutlass_instances(sm80.cu ${options})
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all|native)")
  add_cutlass_instances(sm90.cu -gencode=arch=compute_90a,code=sm_90a)
else()
  add_cutlass_instances(sm90_not_built.cc)
endif()
