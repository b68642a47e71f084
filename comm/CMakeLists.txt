eagerpipe_library(eagerpipe_comm comm
  SOURCES collectives.cc handshake_link.cc launcher.cc links.cc local_group.cc mpi_group.cc peers.cc
          staged_collectives.cc staged_link.cc subgroup.cc watchdog.cc
  PUBLIC eagerpipe_device MPI::MPI_CXX)

if(EAGERPIPE_HAS_CUDA)
  target_sources(eagerpipe_comm PRIVATE gpu_memory_sharing.cc nccl_collectives.cc nccl_communicator.cc nccl_link.cc)
  target_link_libraries(eagerpipe_comm PRIVATE eagerpipe::nccl)
else()
  target_sources(eagerpipe_comm PRIVATE gpu_links_not_built.cc)
endif()
