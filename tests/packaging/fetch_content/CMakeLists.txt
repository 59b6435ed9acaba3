cmake_minimum_required(VERSION 3.19)
project(first CXX)
set(CMAKE_CXX_STANDARD 11) # The target must raise it.

include(FetchContent)
FetchContent_Declare(nablatensor GIT_REPOSITORY ${URL} GIT_TAG main)
FetchContent_MakeAvailable(nablatensor)

add_executable(first first.cpp)
target_link_libraries(first PRIVATE nablatensor::nablatensor)
