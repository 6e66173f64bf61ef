#include "build_info.h"
#include "onepass/core.h"

const char* onepass_version() { return onepass::kVersion; }

const char* onepass_source_hash() { return onepass::kSourceHash; }
