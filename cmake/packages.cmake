# cpack writes a .tar.gz and, on Debian and its relatives, a .deb.
set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_CONTACT "eagerpipe" CACHE STRING "The .deb's maintainer, as in Name <address>")
set(CPACK_PACKAGE_DESCRIPTION "The eagerpipe program, its library and header, its launch scripts and its manual.")
set(CPACK_STRIP_FILES ON)

set(back_end cpu)
if(EAGERPIPE_HAS_CUDA)
  set(back_end cuda${CUDAToolkit_VERSION_MAJOR})
endif()
set(CPACK_PACKAGE_FILE_NAME eagerpipe-${PROJECT_VERSION}-${back_end}-${CMAKE_SYSTEM_PROCESSOR})

find_program(EAGERPIPE_SHLIBDEPS dpkg-shlibdeps)
if(EAGERPIPE_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_RELEASE ${back_end})
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-venv)  # for the tokeniser

# The libraries' packages leave out mpirun and mpi.h, which must come from the same MPI.
if(EAGERPIPE_SHLIBDEPS AND MPIEXEC_EXECUTABLE)
  function(eagerpipe_debian_package_of path result)
    file(REAL_PATH ${path} file)
    execute_process(COMMAND dpkg-query --search ${file} OUTPUT_VARIABLE owner ERROR_QUIET)
    string(REGEX REPLACE ":.*" "" package "${owner}")
    set(${result} ${package} PARENT_SCOPE)
  endfunction()
  eagerpipe_debian_package_of(${MPIEXEC_EXECUTABLE} CPACK_DEBIAN_PACKAGE_DEPENDS)
  eagerpipe_debian_package_of(${MPI_CXX_HEADER_DIR}/mpi.h CPACK_DEBIAN_PACKAGE_SUGGESTS)
endif()

include(CPack)
