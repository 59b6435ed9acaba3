# Defines nablatensor::nablatensor, for the header that was installed with this file, and nablatensor::compiled, which
# compiles the library once for all that link it.
if(TARGET nablatensor::nablatensor)
  return()
endif()

get_filename_component(nablatensor_INCLUDE_DIRS "${CMAKE_CURRENT_LIST_DIR}/../../../include" REALPATH)
add_library(nablatensor::nablatensor INTERFACE IMPORTED)
target_include_directories(nablatensor::nablatensor INTERFACE "${nablatensor_INCLUDE_DIRS}")
target_compile_features(nablatensor::nablatensor INTERFACE cxx_std_17)

# Not required, since a bare-metal target has no threads.
find_package(Threads QUIET)
if(Threads_FOUND)
  target_link_libraries(nablatensor::nablatensor INTERFACE Threads::Threads)
endif()

if(CMAKE_VERSION VERSION_LESS 3.19 OR NOT CMAKE_CXX_COMPILER_LOADED)
  return()
endif()

# The static library is built with the project's own compiler and flags, and only if something links it.
if(NOT TARGET nablatensor_compiled)
  add_subdirectory("${CMAKE_CURRENT_LIST_DIR}/../../nablatensor" nablatensor_compiled EXCLUDE_FROM_ALL)
endif()

# Unlike an alias, an imported target may be named by a library that the project exports.
add_library(nablatensor::compiled INTERFACE IMPORTED)
target_link_libraries(nablatensor::compiled INTERFACE nablatensor_compiled)
