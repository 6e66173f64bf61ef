set(ONEPASS_ONNXRUNTIME AUTO CACHE STRING "Build the ONNX Runtime custom ops: ON, OFF or AUTO")
set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE STRING "Where ONNX Runtime's headers are")
option(ONEPASS_ENGINE_TESTS "Build the examples, and the other programs that pytest runs" OFF)

# What `cmake --install --component python` needs.
add_custom_target(onepass_python)

if(ONEPASS_TORCH)
  add_subdirectory(torch)
  add_dependencies(onepass_python onepass_torch)
endif()

if(ONEPASS_ONNXRUNTIME)
  include(onnxruntime/headers.cmake)
endif()
if(TARGET onepass_onnxruntime_headers)
  add_subdirectory(onnxruntime)
  add_dependencies(onepass_python onepass_onnxruntime)
endif()

add_subdirectory(ggml)

if(ONEPASS_ENGINE_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/engines engine_tests)
endif()
