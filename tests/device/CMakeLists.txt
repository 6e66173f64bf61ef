add_executable(onepass_fallbacks)
add_kernels(onepass_fallbacks fallbacks.cu)
set_target_properties(onepass_fallbacks PROPERTIES CUDA_STANDARD 20)
target_include_directories(onepass_fallbacks PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                     ${PROJECT_SOURCE_DIR}/src)
target_compile_options(onepass_fallbacks PRIVATE --fmad=false --expt-relaxed-constexpr
                                                 -Xcompiler=-fopenmp,-ffp-contract=off)
target_link_libraries(onepass_fallbacks PRIVATE CUDA::cudart_static OpenMP::OpenMP_CXX)
install(TARGETS onepass_fallbacks RUNTIME DESTINATION ${python_lib_dir} COMPONENT tests)
