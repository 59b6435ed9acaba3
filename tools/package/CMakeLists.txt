# The static library behind nablatensor::compiled. It has a directory of its own so that it can drop MSVC's debugging
# flags, which CMake keeps for each directory. Give it macros as PUBLIC, and all that link it get them too:
#
#     target_compile_definitions(nablatensor_compiled PUBLIC NABLA_VULKAN)
cmake_policy(VERSION 3.19)

add_library(nablatensor_compiled STATIC nablatensor.cpp)
target_link_libraries(nablatensor_compiled PUBLIC nablatensor::nablatensor)
target_compile_definitions(nablatensor_compiled INTERFACE NABLA_SEPARATE)

# Wherever there are shared libraries, one may link this, and the Vulkan backend opens one.
get_property(has_shared_libraries GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS)
if(has_shared_libraries)
  set_target_properties(nablatensor_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(nablatensor_compiled PUBLIC ${CMAKE_DL_LIBS})
endif()

# It is optimized even in a debug build, where it gets line numbers alone. A section for each function lets the linker
# drop what a program does not call.
set(for_speed "$<NOT:$<CONFIG:MinSizeRel>>")
if(MSVC)
  string(REGEX REPLACE "[/-](RTC[1csu]+|Od|Ob0)" "" CMAKE_CXX_FLAGS_DEBUG "${CMAKE_CXX_FLAGS_DEBUG}")
  set_target_properties(nablatensor_compiled PROPERTIES MSVC_RUNTIME_CHECKS "")
  target_compile_options(nablatensor_compiled PRIVATE $<${for_speed}:/O2> /Gy /Gw /bigobj)
else()
  target_compile_options(nablatensor_compiled PRIVATE
    $<${for_speed}:-O2> $<$<CONFIG:Debug,RelWithDebInfo>:-g1> -ffunction-sections -fdata-sections)
  if(APPLE)
    target_link_options(nablatensor_compiled INTERFACE LINKER:-dead_strip)
  else()
    target_link_options(nablatensor_compiled INTERFACE LINKER:--gc-sections)
  endif()
endif()
