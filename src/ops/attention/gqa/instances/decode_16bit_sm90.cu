// The decode kernels for 16-bit caches.
#include "ops/attention/gqa/decode_sm90.cuh"

namespace onepass {

void gqa_decode_16bit_cuda(const GqaParams& params, const GqaPlan& plan,
                           const onepass_context& context) {
  launch_gqa_decode</*kQuantized=*/false>(params, plan, context);
}

}  // namespace onepass
