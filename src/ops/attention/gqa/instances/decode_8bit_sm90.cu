// The decode kernels for 8-bit caches, with TMA.
#include "ops/attention/gqa/decode.cuh"
#include "ops/attention/gqa/tma_keys_sm90.cuh"

namespace onepass {

void gqa_decode_8bit_sm90(const GqaParams& params, const GqaPlan& plan,
                          const onepass_context& context) {
  launch_gqa_decode<TmaKeys, CacheMaps, /*kQuantized=*/true>(params, plan, context);
}

}  // namespace onepass
