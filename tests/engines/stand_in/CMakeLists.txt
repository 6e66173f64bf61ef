add_library(onepass_stand_in MODULE device.cpp kernels.cpp provider.cpp)
target_link_libraries(onepass_stand_in PRIVATE onepass_onnxruntime_headers onepass_warnings
                                               CUDA::cudart_static)
target_link_options(onepass_stand_in PRIVATE LINKER:--no-undefined LINKER:-z,nodelete
                    LINKER:--exclude-libs,ALL)
install(TARGETS onepass_stand_in LIBRARY DESTINATION ${python_lib_dir} COMPONENT tests)
