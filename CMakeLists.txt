# Gives nablatensor::compiled and nablatensor::nablatensor to FetchContent and add_subdirectory. The tests are built by
# make or Meson.
cmake_minimum_required(VERSION 3.19)

execute_process(COMMAND sh "${CMAKE_CURRENT_SOURCE_DIR}/tools/version.sh"
  OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
project(nablatensor VERSION ${version} LANGUAGES CXX)

# The package that `make install` would copy is made in the build directory, and used from there.
set(package "${PROJECT_BINARY_DIR}/package")
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env "CXX=${CMAKE_CXX_COMPILER}" sh tools/package.sh "${package}" "${PROJECT_BINARY_DIR}/deps"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS nablatensor.hpp)
include("${package}/share/cmake/nablatensor/nablatensor-config.cmake")
set_target_properties(nablatensor::nablatensor nablatensor::compiled PROPERTIES IMPORTED_GLOBAL TRUE)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  install(DIRECTORY "${package}/" DESTINATION .)
endif()
