// The prefill kernels for 8-bit caches.
#include "ops/attention/gqa/prefill_sm90a.cuh"

namespace onepass {

void gqa_prefill_coded_cuda(const GqaParams& params, const PrefillPlan& plan,
                            const onepass_context& context) {
  launch_gqa_prefill</*kQuantized=*/true>(params, plan, context);
}

}  // namespace onepass
