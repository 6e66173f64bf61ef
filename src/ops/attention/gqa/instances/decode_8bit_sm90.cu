// The decode kernels for 8-bit caches.
#include "ops/attention/gqa/decode_sm90.cuh"

namespace onepass {

void gqa_decode_8bit_cuda(const GqaParams& params, const GqaPlan& plan,
                          const onepass_context& context) {
  launch_gqa_decode</*kQuantized=*/true>(params, plan, context);
}

}  // namespace onepass
