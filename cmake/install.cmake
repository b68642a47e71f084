# Every path inside the prefix is relative, so the prefix can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Libraries that launch/setup put under .deps would go with the checkout, so they are installed too.
set(private_libraries ${CMAKE_INSTALL_LIBDIR}/eagerpipe)
file(GLOB local_libraries ${local_prefix}/lib/*.so.* ${local_prefix}/root/usr/lib/*-linux-gnu/*.so.*)
if(NOT EAGERPIPE_HAS_CUDA)
  list(FILTER local_libraries EXCLUDE REGEX "/lib(cudnn|nccl)[^/]*$")
endif()
foreach(library IN LISTS local_libraries)
  cmake_path(GET library FILENAME name)
  file(REAL_PATH ${library} file)
  if(library MATCHES "\\.so\\.[0-9]+$" OR NOT IS_SYMLINK ${library})
    install(FILES ${file} DESTINATION ${private_libraries} RENAME ${name})
  endif()
endforeach()

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(TARGET eagerpipe APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib}/eagerpipe)
set_property(TARGET eagerpipe_shared APPEND PROPERTY INSTALL_RPATH $ORIGIN/eagerpipe)
# And the site's own MPI and CUDA, where the build found them.
set_target_properties(eagerpipe eagerpipe_shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS eagerpipe)
install(TARGETS eagerpipe_shared EXPORT eagerpipe INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/eagerpipe)
write_basic_package_version_file(eagerpipe-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT eagerpipe NAMESPACE eagerpipe:: FILE eagerpipe-targets.cmake DESTINATION ${config_folder})
install(FILES cmake/eagerpipe-config.cmake ${PROJECT_BINARY_DIR}/eagerpipe-config-version.cmake
  DESTINATION ${config_folder})

# The scripts keep their layout, and links put them on the PATH as eagerpipe-NAME.
set(scripts eagerpipe/launch)
install(DIRECTORY launch/shell launch/tokenizing DESTINATION ${CMAKE_INSTALL_DATADIR}/${scripts}
  PATTERN __pycache__ EXCLUDE PATTERN cuda.sh EXCLUDE)
install(FILES launch/tokenize_text.py DESTINATION ${CMAKE_INSTALL_DATADIR}/${scripts})
install(FILES launch/requirements/tokenize.txt DESTINATION ${CMAKE_INSTALL_DATADIR}/${scripts}/requirements)
file(RELATIVE_PATH bin_to_scripts ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/${scripts})
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/links)
foreach(script IN ITEMS ranks share-gpu tokenize)
  install(PROGRAMS launch/${script} DESTINATION ${CMAKE_INSTALL_DATADIR}/${scripts})
  file(CREATE_LINK ${bin_to_scripts}/${script} ${PROJECT_BINARY_DIR}/links/eagerpipe-${script} SYMBOLIC)
endforeach()
install(DIRECTORY ${PROJECT_BINARY_DIR}/links/ TYPE BIN)

set(manual ${CMAKE_INSTALL_DATAROOTDIR}/doc/eagerpipe)
install(FILES README.md CHANGELOG.md DESTINATION ${manual})
install(DIRECTORY docs DESTINATION ${manual})
