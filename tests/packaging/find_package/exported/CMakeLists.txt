# Another directory finds the package first, and exports a library that links it.
find_package(nablatensor REQUIRED)
add_library(exported INTERFACE)
target_link_libraries(exported INTERFACE nablatensor::compiled)
install(TARGETS exported EXPORT exported)
install(EXPORT exported DESTINATION share/cmake/exported)
