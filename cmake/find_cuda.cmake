# Sets `present_gpus`, the compute capabilities of this machine's GPUs from Ampere on, and
# `wants_cuda`, the default of ONEPASS_CUDA. enable_cuda() then chooses the toolkit.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE listing ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" present_gpus "${listing}")
list(TRANSFORM present_gpus REPLACE "[.\n]" "")
list(FILTER present_gpus EXCLUDE REGEX "^[1-7].$")

# A toolkit without a GPU, as in a container's build, means that the GPU is elsewhere.
find_program(nvcc_on_path nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
if(present_gpus OR nvcc_on_path OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  set(wants_cuda ON)
else()
  set(wants_cuda OFF)
endif()

function(is_recent_nvcc result candidate)
  execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE version ERROR_QUIET)
  if(NOT version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 13)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# The machine's own comes first, as it is known to suit the machine's C++ compiler. NVIDIA's package
# is among the requirements of a Python build.
function(find_nvcc)
  if(DEFINED ENV{CUDACXX})
    return()
  endif()
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';')"
                  OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_program(CMAKE_CUDA_COMPILER nvcc NO_DEFAULT_PATH PATHS ENV PATH ${packages}
               PATH_SUFFIXES cu13/bin VALIDATOR is_recent_nvcc)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "The CUDA backend needs the nvcc of CUDA 13 or later. Put one on PATH, or run\n"
                        "  pip install 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'\n"
                        "To build the CPU backend alone, set ONEPASS_CUDA=OFF.")
  endif()
endfunction()

# CMake's own search does not know the package's layout, and would take an older toolkit's runtime
# from the system's folders.
macro(enable_cuda)
  find_nvcc()
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  set(beside_nvcc NO_DEFAULT_PATH PATHS ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
  find_library(CUDA_CUDART libcudart.so.13 ${beside_nvcc})
  find_library(CUDA_cudart_static_LIBRARY cudart_static ${beside_nvcc})
  find_package(CUDAToolkit 13.0 REQUIRED)
endmacro()
