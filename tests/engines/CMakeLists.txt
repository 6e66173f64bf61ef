# What pytest needs is installed beside the library, as the component `tests`, which no wheel has.
find_package(CUDAToolkit QUIET)
if(TARGET onepass_onnxruntime AND CUDAToolkit_FOUND)
  add_subdirectory(stand_in)
endif()

# In this tree the examples meet the linter, and in the test below the installed package.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples examples)
if(TARGET decode_graph)
  set_target_properties(decode_graph PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS decode_graph RUNTIME DESTINATION ${python_lib_dir} COMPONENT tests)
endif()

add_test(NAME Examples.BuildAgainstTheInstalledPackage
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSOURCE=${PROJECT_SOURCE_DIR}
                 -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed -DWITH_CUDA=${CUDAToolkit_FOUND}
                 -DGENERATOR=${CMAKE_GENERATOR} -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
