cmake_minimum_required(VERSION 3.19)
project(first CXX)
set(CMAKE_CXX_STANDARD 11) # The target must raise it.

add_subdirectory(exported)

foreach(unsuitable 0.0.1 ${VERSION}.1 999 0...<${VERSION})
  find_package(nablatensor ${unsuitable} QUIET)
  if(nablatensor_FOUND)
    message(FATAL_ERROR "version ${VERSION} was taken for ${unsuitable}")
  endif()
endforeach()

string(REGEX MATCH "^[0-9]+\\.[0-9]+" major_and_minor ${VERSION})
find_package(nablatensor ${major_and_minor} REQUIRED)
find_package(nablatensor 0...${VERSION} REQUIRED)
find_package(nablatensor ${VERSION} EXACT REQUIRED)

add_executable(alone alone.cpp)
target_link_libraries(alone PRIVATE nablatensor::nablatensor)

target_compile_definitions(nablatensor_compiled PUBLIC NABLA_ANY_LINK_ORDER)
add_executable(separate EXCLUDE_FROM_ALL separate.cpp)
target_link_libraries(separate PRIVATE nablatensor::compiled)
