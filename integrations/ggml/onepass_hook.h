// What the patched ggml-cuda calls ahead of its own attention kernels. ggml compiles this as C++17.
#pragma once

#include <cstddef>
#include <functional>

#include "ggml.h"
#include "onepass/core.h"

namespace onepass_ggml {

// Enqueues a FLASH_ATTN_EXT node on `stream`, or returns false to leave it to the caller.
// `allocate` is called at most once, for scratch memory that work on the stream may use.
//
// The environment's ONEPASS_GGML says which nodes to take: `faster`, the default, `all` or `none`.
bool take_over(const ggml_tensor& node, onepass_device device, void* stream,
               const std::function<void*(size_t)>& allocate);

// Whether a node is of a kind on which the kernels for other GPUs took at most half of ggml-cuda's
// time on an H100. Nothing has been timed on those GPUs, so by default they take only such nodes.
bool is_far_ahead(const ggml_tensor& node);

}  // namespace onepass_ggml
