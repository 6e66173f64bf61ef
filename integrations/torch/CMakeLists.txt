# The PyTorch binding. It uses only the stable ABI, so one build serves torch 2.10 and later.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_root)
  message(FATAL_ERROR "ONEPASS_TORCH needs torch 2.10 or later in ${Python_EXECUTABLE}")
endif()

add_library(onepass_torch MODULE binding.cpp failure.cpp fields.cpp operation.cpp)
target_sources(onepass_torch PRIVATE
  attention.cpp delta.cpp ffn.cpp hyper.cpp linear.cpp moe.cpp norm.cpp select.cpp)
target_include_directories(onepass_torch SYSTEM PRIVATE ${torch_root}/include)
target_compile_definitions(onepass_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(onepass_torch PRIVATE onepass onepass_warnings
                                            ${torch_root}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
set_target_properties(onepass_torch PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS onepass onepass_torch LIBRARY DESTINATION ${python_lib_dir} COMPONENT python)

# For `onepass info`. The runtime is linked statically and hidden, so Python cannot ask it.
set(cuda_runtime none)
if(ONEPASS_CUDA)
  set(cuda_runtime ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
endif()
file(CONFIGURE OUTPUT cuda_runtime.txt CONTENT "${cuda_runtime}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/cuda_runtime.txt DESTINATION ${python_lib_dir} COMPONENT python)
