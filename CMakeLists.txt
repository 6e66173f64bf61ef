cmake_minimum_required(VERSION 3.25.2) # The first that knows C++20 for CUDA.
project(onepass VERSION 0.1.0 LANGUAGES CXX)

include(cmake/find_cuda.cmake)

option(ONEPASS_CUDA "Build the CUDA backend" ${wants_cuda})
set(ONEPASS_CUDA_ARCHS native CACHE STRING "The GPUs to build for: native, all, or such as 86;120")
option(ONEPASS_SIMULATED "Assemble another GPU's kernels for Hopper, to test them there" OFF)
option(ONEPASS_TORCH "Build the PyTorch binding" OFF)
option(ONEPASS_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(ONEPASS_SANITIZE "Build with ASan and UBSan, and add the fuzzer to the tests" OFF)
option(ONEPASS_RACECHECK "Build slower kernels, whose barriers racecheck can follow" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(ONEPASS_SANITIZE)
  include(cmake/sanitize.cmake)
endif()

add_library(onepass_warnings INTERFACE)
target_compile_options(
  onepass_warnings
  INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
            $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>)

set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_target(
  onepass_build_info
  COMMAND ${CMAKE_COMMAND} -DVERSION=${PROJECT_VERSION} -DOUTPUT=${generated}/build_info.h -P
          cmake/build_info.cmake
  BYPRODUCTS ${generated}/build_info.h
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# Object libraries, so that the C++ tests can reach what the shared library hides, and put a stand-in
# in the place of onepass_runtime.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/core/*.cpp src/ops/*.cpp)
add_library(
  onepass_objects OBJECT ${host_sources} src/runtime/bad_value_log.cpp src/runtime/device_api.cpp
                         src/runtime/diagnosis.cpp src/runtime/gpu.cpp)
add_library(onepass_runtime OBJECT)
target_link_libraries(onepass_runtime PRIVATE onepass_objects)
add_dependencies(onepass_objects onepass_build_info)
target_include_directories(onepass_objects PUBLIC include src PRIVATE ${generated})

# Rounding points are part of each contract, so the compilers may not fuse a * b + c on their own.
target_compile_options(onepass_objects PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>
                                               $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)

if(NOT ONEPASS_SANITIZE) # On one thread, whatever the fuzzer finds happens again.
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(onepass_objects PUBLIC OpenMP::OpenMP_CXX)
endif()
target_link_libraries(onepass_objects PUBLIC onepass_warnings)

if(ONEPASS_CUDA)
  enable_cuda()
  include(cmake/targets.cmake)
  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/runtime/*.cu src/ops/*.cu)
  add_kernels(onepass_objects ${kernel_sources})
  target_sources(
    onepass_objects
    PRIVATE src/runtime/cuda_check.cpp src/runtime/driver.cpp src/runtime/occupancy.cpp
            src/runtime/stream_context.cpp src/runtime/tensor_map.cpp)
  target_sources(onepass_runtime PRIVATE src/runtime/counter_pool.cpp src/runtime/runtime.cpp)
  set_target_properties(onepass_objects PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(onepass_objects
                         PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_compile_definitions(
    onepass_objects PRIVATE ONEPASS_WITH_CUDA $<$<BOOL:${ONEPASS_RACECHECK}>:ONEPASS_RACECHECK>)
  target_link_libraries(onepass_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  message(NOTICE "onepass: no GPU or nvcc, or ONEPASS_CUDA is off: building the CPU backend alone")
  target_sources(onepass_runtime PRIVATE src/runtime/runtime_absent.cpp)
endif()

list(JOIN cuda_targets , targets)
add_library(onepass_targets INTERFACE) # For src/runtime/targets.h and the runtime.
target_compile_definitions(
  onepass_targets INTERFACE $<$<COMPILE_LANGUAGE:CXX>:ONEPASS_TARGETS=${targets}>
                            $<$<COMPILE_LANGUAGE:CXX>:ONEPASS_SIMULATED=$<BOOL:${ONEPASS_SIMULATED}>>)
target_link_libraries(onepass_objects PUBLIC onepass_targets)

add_library(onepass SHARED)
target_link_libraries(onepass PRIVATE onepass_objects onepass_runtime)
target_include_directories(onepass INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(onepass PRIVATE LINKER:--no-undefined
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
if(ONEPASS_SANITIZE) # Clang links the sanitizers' runtime into programs only.
  set_target_properties(onepass PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

include(cmake/package.cmake)

set(python_lib_dir onepass/lib$<$<BOOL:${ONEPASS_SIMULATED}>:/simulated>)

enable_testing()
add_subdirectory(integrations)
if(ONEPASS_ENGINE_TESTS AND ONEPASS_CUDA)
  add_subdirectory(tests/device)
endif()
if(ONEPASS_TESTS)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/cpp)
endif()
