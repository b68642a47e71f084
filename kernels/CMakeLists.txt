eagerpipe_library(eagerpipe_device kernels/device
  SOURCES device/arena.cc device/cpu_device.cc device/gpu_presence.cc device/status.cc
  PUBLIC absl::statusor absl::strings absl::str_format glog Threads::Threads)

eagerpipe_library(eagerpipe_kernels kernels
  SOURCES ops.cc cpu/attention.cc cpu/cpu_ops.cc cpu/flat_kernels.cc cpu/float_block.cc cpu/fp8.cc cpu/matmul.cc cpu/norms.cc
          cpu/row_kernels.cc cpu/softmax.cc cpu/summary.cc cuda/workspace_limits.cc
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
set(vendor_sources cuda/cublas_matmul.cc cuda/cudnn_attention.cc)
file(GLOB kernel_sources CONFIGURE_DEPENDS cuda/*.cu)
# nvcc reads its headers anew for every file and architecture, and CMake before 3.31 joins no CUDA files.
if(CMAKE_UNITY_BUILD)
  list(TRANSFORM kernel_sources REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  string(JOIN "" includes ${includes})
  set(kernel_sources ${CMAKE_CURRENT_BINARY_DIR}/all_kernels.cu)
  file(CONFIGURE OUTPUT ${kernel_sources} CONTENT "${includes}")
endif()
target_sources(eagerpipe_kernels PRIVATE ${vendor_sources} ${kernel_sources}
  cuda/attention_paths.cc cuda/choose_attention.cc cuda/cuda_ops.cc cuda/proof.cc)
target_link_libraries(eagerpipe_kernels PRIVATE CUDA::cublasLt CUDA::nvrtc eagerpipe::cudnn ${CMAKE_DL_LIBS})
set_source_files_properties(${vendor_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# cudnn-frontend only describes graphs, and takes minutes to optimise.
set_source_files_properties(cuda/cudnn_attention.cc PROPERTIES COMPILE_OPTIONS -O1)
