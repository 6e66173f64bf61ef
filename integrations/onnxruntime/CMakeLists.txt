# The custom-op library. It needs ONNX Runtime's headers, and links none of it.
add_library(onepass_onnxruntime MODULE built_in.cpp infer_shape.cpp kernel.cpp library.cpp node.cpp
                                       translate.cpp)
target_link_libraries(onepass_onnxruntime PRIVATE onepass onepass_onnxruntime_headers
                                                  onepass_warnings)

# ONNX Runtime closes the library with its last session, when OpenMP's threads are still alive.
target_link_options(onepass_onnxruntime PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
set_target_properties(onepass_onnxruntime PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS onepass_onnxruntime LIBRARY DESTINATION ${python_lib_dir} COMPONENT python)
