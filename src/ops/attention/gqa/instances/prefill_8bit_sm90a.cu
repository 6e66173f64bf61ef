// The prefill kernels for 8-bit caches.
#include "ops/attention/gqa/prefill_sm90a.cuh"

namespace onepass {

void gqa_prefill_8bit_cuda(const GqaParams& params, const GqaPlan& plan,
                           const onepass_context& context) {
  launch_gqa_prefill</*kQuantized=*/true>(params, plan, context);
}

}  // namespace onepass
