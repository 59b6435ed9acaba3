# Defines nablatensor::nablatensor, for the header that was installed with this file.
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
