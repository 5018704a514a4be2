cmake_minimum_required(VERSION 3.26)
project(shmcache LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "shmcache runs on Linux only")
endif()
option(SHMCACHE_WERROR "Treat warnings as errors" OFF)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Small functions call each other across files on every lookup.
include(CheckIPOSupported)
check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src_c/*.c)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS src_c/*.h)
# Every file is compiled for Python's limited API, but only those in src_c/python use Python.
add_library(pool OBJECT ${sources})
target_compile_definitions(pool PRIVATE _GNU_SOURCE Py_LIMITED_API=0x030A0000)
target_include_directories(pool SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_options(pool PRIVATE -fno-plt -iquote${CMAKE_CURRENT_SOURCE_DIR}/src_c)
target_compile_options(pool PRIVATE -Wall -Wextra -Wconversion -Wshadow
                                    $<$<C_COMPILER_ID:Clang>:-Wno-enum-float-conversion>
                                    $<$<BOOL:${SHMCACHE_WERROR}>:-Werror>)

set(binding ${CMAKE_CURRENT_BINARY_DIR}/_native.c)
add_custom_command(
  OUTPUT ${binding}
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/src_c/bind.py ${binding}
  DEPENDS src_c/bind.py ${headers})

python_add_library(_native MODULE USE_SABI 3.10 WITH_SOABI ${binding})
set_target_properties(_native PROPERTIES SUFFIX .abi3.so) # on 3.15 CMake picks abi3t, which older Pythons ignore
# The headers are for quoted includes only: memory.h is also the name of a system header.
target_compile_options(_native PRIVATE -iquote${CMAKE_CURRENT_SOURCE_DIR}/src_c)
target_link_libraries(_native PRIVATE pool Threads::Threads m)
install(TARGETS _native DESTINATION shmcache)
