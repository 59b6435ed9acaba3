cmake_minimum_required(VERSION 3.19)
project(first CXX)
set(CMAKE_CXX_STANDARD 11) # The target must raise it.

include(FetchContent)
FetchContent_Declare(nablatensor GIT_REPOSITORY ${URL} GIT_TAG main)
FetchContent_MakeAvailable(nablatensor)

add_executable(alone alone.cpp)
target_link_libraries(alone PRIVATE nablatensor::nablatensor)

target_compile_definitions(nablatensor_compiled PUBLIC NABLA_ANY_LINK_ORDER)
add_executable(separate EXCLUDE_FROM_ALL separate.cpp)
target_link_libraries(separate PRIVATE nablatensor::compiled)
