# None of these tests needs a GPU.
enable_language(C)
find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(
  onepass_tests
  calling_convention_test.cpp
  delta_mixer_plan_test.cpp
  few_rows_plan_test.cpp
  gather_plan_test.cpp
  gqa_plan_test.cpp
  hyper_plan_test.cpp
  linear_plan_test.cpp
  matmul_plan_test.cpp
  ops_test.cpp
  overlap_test.cpp
  support.cpp
  top_k_plan_test.cpp)
target_link_libraries(onepass_tests PRIVATE onepass_objects onepass_runtime GTest::gmock_main)
target_compile_options(onepass_tests PRIVATE -ffp-contract=off) # Like the library.
if(ONEPASS_SANITIZE)
  # The sweeps over millions of cases would take minutes.
  gtest_discover_tests(onepass_tests DISCOVERY_MODE PRE_TEST TEST_FILTER "-*IsNeverMissed")
else()
  target_sources(onepass_tests PRIVATE divisor_test.cpp math_test.cpp)
  gtest_discover_tests(onepass_tests DISCOVERY_MODE PRE_TEST)
endif()

# Calls on "CUDA" tensors, with a stand-in for the machine.
add_executable(onepass_stand_in_tests limits_test.cpp machines_test.cpp small_gpus_test.cpp)
target_link_libraries(onepass_stand_in_tests PRIVATE onepass_drafts onepass_objects
                                                     GTest::gmock_main)
target_compile_definitions(onepass_stand_in_tests
                           PRIVATE $<$<BOOL:${ONEPASS_CUDA}>:ONEPASS_WITH_CUDA>)
gtest_discover_tests(onepass_stand_in_tests DISCOVERY_MODE PRE_TEST)

if(ONEPASS_SANITIZE)
  # Optimising the tests, and parsing GoogleTest for each, would take far longer than they run.
  foreach(tests IN ITEMS onepass_tests onepass_stand_in_tests)
    target_compile_options(${tests} PRIVATE -O0)
    target_precompile_headers(${tests} PRIVATE <gmock/gmock.h>)
  endforeach()
  return()
endif()

# The runtime's own sources, on a fake of CUDA.
if(ONEPASS_CUDA)
  set(faked core/error core/settings runtime/bad_value_log runtime/counter_pool runtime/cuda_check
            runtime/device_api runtime/diagnosis runtime/occupancy runtime/runtime runtime/stream_context)
  list(TRANSFORM faked REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
  add_executable(onepass_context_tests contexts_test.cpp fake_cuda.cpp ${faked})
  target_include_directories(onepass_context_tests PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                           ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(onepass_context_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(onepass_context_tests PRIVATE onepass_warnings GTest::gmock_main)
  target_compile_definitions(onepass_context_tests PRIVATE ONEPASS_TARGETS=90 ONEPASS_SIMULATED=0)
  gtest_discover_tests(onepass_context_tests DISCOVERY_MODE PRE_TEST)
endif()

# The library as a C program meets it: the public headers and the shared object.
set(strict_c -std=c11 -pedantic-errors -Wall -Wextra -Wstrict-prototypes -Werror)
set(include_dir ${PROJECT_SOURCE_DIR}/include)

file(GLOB headers CONFIGURE_DEPENDS ${include_dir}/onepass/*.h)
foreach(header IN LISTS headers)
  cmake_path(GET header STEM name)
  add_test(NAME C.HeaderStandsAlone/${name}
           COMMAND ${CMAKE_C_COMPILER} ${strict_c} -I${include_dir} -fsyntax-only -x c ${header})
endforeach()

add_executable(onepass_c_caller c_caller.c)
target_compile_options(onepass_c_caller PRIVATE ${strict_c})
target_link_libraries(onepass_c_caller PRIVATE onepass)
add_test(NAME C.RunsAnOperation COMMAND onepass_c_caller)

add_test(NAME C.ExportsMatchTheHeaders
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:onepass>
                 "-DHEADERS=${headers}" -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
