eagerpipe_library(eagerpipe_device kernels/device
  SOURCES device/cpu_device.cc device/gpu_presence.cc device/status.cc
  PUBLIC absl::statusor absl::strings absl::str_format glog Threads::Threads)

eagerpipe_library(eagerpipe_kernels kernels
  SOURCES ops.cc cpu/attention.cc cpu/cpu_ops.cc cpu/flat_kernels.cc cpu/float_block.cc cpu/fp8.cc cpu/matmul.cc cpu/norms.cc
          cpu/row_kernels.cc cpu/softmax.cc cpu/summary.cc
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

set(cuda_host_sources cuda/cublas_matmul.cc cuda/cuda_ops.cc cuda/cudnn_attention.cc)
target_sources(eagerpipe_kernels PRIVATE ${cuda_host_sources}
  cuda/activations.cu cuda/cross_entropy.cu cuda/embedding.cu cuda/head_norm.cu cuda/norm.cu cuda/parameters.cu
  cuda/plain_attention.cu cuda/quantize.cu cuda/row_sums.cu cuda/summary.cu cuda/unwritten.cu)
target_link_libraries(eagerpipe_kernels PRIVATE CUDA::cublasLt CUDA::nvrtc eagerpipe::cudnn ${CMAKE_DL_LIBS})
set_source_files_properties(${cuda_host_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# cudnn-frontend only describes graphs, and takes minutes to optimise.
set_source_files_properties(cuda/cudnn_attention.cc PROPERTIES COMPILE_OPTIONS -O1)
