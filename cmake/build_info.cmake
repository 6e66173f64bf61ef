# Run in script mode at the project's root. Writes OUTPUT with VERSION and the hash that this prints:
#   find CMakeLists.txt include src integrations/torch -type f | LC_ALL=C sort | xargs sha256sum | sha256sum
file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} include/* src/* integrations/torch/*)
list(APPEND sources CMakeLists.txt)
list(SORT sources)
foreach(source IN LISTS sources)
  file(SHA256 ${source} digest)
  string(APPEND listing "${digest}  ${source}\n")
endforeach()
string(SHA256 source_hash "${listing}")

file(CONFIGURE OUTPUT ${OUTPUT} CONTENT [[
#pragma once

namespace onepass {

inline constexpr const char* kVersion = "@VERSION@";
inline constexpr const char* kSourceHash = "@source_hash@";

}  // namespace onepass
]] @ONLY)
