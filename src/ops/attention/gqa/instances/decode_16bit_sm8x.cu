// The decode kernels for 16-bit caches, without TMA.
#include "ops/attention/gqa/copied_keys_sm8x.cuh"
#include "ops/attention/gqa/decode.cuh"

namespace onepass {

void gqa_decode_16bit_sm8x(const GqaParams& params, const GqaPlan& plan,
                           const onepass_context& context) {
  launch_gqa_decode<CopiedKeys, NoMaps, /*kQuantized=*/false>(params, plan, context);
}

}  // namespace onepass
