// Translates ggml's FLASH_ATTN_EXT into onepass_masked_attention.
#pragma once

#include <optional>
#include <vector>

#include "ggml.h"
#include "onepass/attention.h"

namespace onepass_ggml {

// The node's promise that no mask row has more finite entries than this, or 0 if it makes none.
int32_t visible_keys_hint(const ggml_tensor& node);

class Attention {
 public:
  // Gives nothing if onepass cannot compute `node` on `device`. The node's tensors need memory only
  // if the result is to be run. The plan is for `stream`, which may have only a part of the GPU.
  static std::optional<Attention> translate(const ggml_tensor& node, onepass_device device,
                                            void* stream);

  // More than one if heads, or some but not all sequences, have masks of their own.
  size_t call_count() const { return calls_.size(); }
  size_t workspace_bytes() const { return workspace_bytes_; }

  onepass_status run(void* workspace) const;

 private:
  explicit Attention(void* stream) : stream_(stream) {}

  bool add(const onepass_masked_attention_args& call);

  void* stream_;
  std::vector<onepass_masked_attention_args> calls_;
  size_t workspace_bytes_ = 0;
  bool needs_counters_ = false;
};

}  // namespace onepass_ggml
