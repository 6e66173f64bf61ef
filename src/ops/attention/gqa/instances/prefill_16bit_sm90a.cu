// The prefill kernels for 16-bit caches.
#include "ops/attention/gqa/prefill_sm90a.cuh"

namespace onepass {

void gqa_prefill_16bit_cuda(const GqaParams& params, const GqaPlan& plan,
                            const onepass_context& context) {
  launch_gqa_prefill</*kQuantized=*/false>(params, plan, context);
}

}  // namespace onepass
