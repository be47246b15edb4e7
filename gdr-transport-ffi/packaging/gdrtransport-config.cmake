# find_package(gdrtransport) gives the targets gdrtransport::gdrtransport (shared) and gdrtransport::static.

if(NOT TARGET gdrtransport::gdrtransport)
  # From this file's place, so that the tree can be moved.
  get_filename_component(_gdrt_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_gdrt_prefix "${_gdrt_prefix}/../../.." ABSOLUTE)

  add_library(gdrtransport::gdrtransport SHARED IMPORTED)
  set_target_properties(gdrtransport::gdrtransport PROPERTIES
    IMPORTED_LOCATION "${_gdrt_prefix}/lib/libgdrtransport.so.0"
    IMPORTED_SONAME libgdrtransport.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_gdrt_prefix}/include")

  # With nodelete, a plug-in that contains it stays mapped after dlclose, as the shared library does.
  add_library(gdrtransport::static STATIC IMPORTED)
  set_target_properties(gdrtransport::static PROPERTIES
    IMPORTED_LOCATION "${_gdrt_prefix}/lib/libgdrtransport.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_gdrt_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m;-Wl,-z,nodelete")

  unset(_gdrt_prefix)
endif()
