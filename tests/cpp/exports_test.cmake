# Run in script mode. Fails unless LIBRARY exports the functions that HEADERS declare and no other
# symbol: a leaked one could displace the host's own CUDA runtime or C++ library.
foreach(header IN LISTS HEADERS)
  file(READ ${header} text)
  string(REGEX MATCHALL "\nONEPASS_API [^(]+" declarations "${text}")
  list(TRANSFORM declarations REPLACE ".*(onepass_[a-z0-9_]+)$" "\\1")
  list(APPEND declared ${declarations})
endforeach()

execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE " [^\n]*" "" names "${listing}")
string(REGEX MATCHALL "[^\n]+" exported "${names}")

list(SORT declared)
list(SORT exported)
if(NOT "${exported}" STREQUAL "${declared}")
  message(FATAL_ERROR "declared: ${declared}\nexported: ${exported}")
endif()
