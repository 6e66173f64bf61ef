/* A routed mixture of experts. */
#ifndef ONEPASS_MOE_H_
#define ONEPASS_MOE_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ONEPASS_MAX_EXPERTS = 1024, ONEPASS_MAX_ROUTES = 32 };

/* Each token has k *routes*: an expert e = ids[t][j], and a weight for its result. For each route,
 *
 *   y = R(down[e] * swiglu(R(gate[e] * x[t]), R(up[e] * x[t])))
 *
 * With FP8 weights that is onepass_fp8_ffn, which also quantises x and the SwiGLU. Then
 *
 *   out[t] = R(scale * (sum over j, in order, of weights[t][j] * y) + shared[t])
 *
 * A route is *absent* if its id is not from 0 to the number of experts - 1, or with `expert_map`,
 * if it is not an index of the map or its entry is no expert. An absent route adds nothing,
 * whatever its weight, so that engines can mark padding and other ranks' experts with any such id.
 * A token may name one expert several times.
 *
 * The hidden size H and the width I are multiples of 128. On CUDA the order of each product's sum
 * depends on the shapes, but on no value of another token. */
typedef struct onepass_moe_args {
  size_t struct_size;

  /* [T, H], float16 or bfloat16. Its rows, and those of `shared`, `out` and the experts' weights,
   * are contiguous and start at multiples of 16 bytes. */
  onepass_tensor x;

  /* [T, k], float32 or in x's type, with a contiguous last axis. k is from 1 to
   * ONEPASS_MAX_ROUTES. */
  onepass_tensor weights;

  onepass_tensor ids;        /* Index tensor [T, k]. */
  onepass_tensor expert_map; /* Optional index tensor, from each id to one of the E experts. */

  /* [E, 2 I, H], gate first, and [E, H, I]: both in x's type, or both e4m3. E is from 1 to
   * ONEPASS_MAX_EXPERTS. */
  onepass_tensor gate_up_weight;
  onepass_tensor down_weight;

  /* For e4m3 weights: float32 [E, 2 I / 128, H / 128] and [E, H / 128, I / 128], with any strides.
   */
  onepass_tensor gate_up_scales;
  onepass_tensor down_scales;

  onepass_tensor shared; /* Optional, like x: the result of a shared expert. */
  onepass_tensor out;    /* Like x. It may be `x` or `shared` itself, but not both. */
  float scale;           /* 0 stands for 1. */

  /* As in onepass_swiglu_args. The last two matter only with FP8 weights. */
  float limit;
  float alpha;
  bool up_plus_one;
  bool skip_activation_rounding;
  bool multiply_by_inverse;
  onepass_fp8_options fp8;
} onepass_moe_args;

ONEPASS_API onepass_status onepass_moe_query(const onepass_moe_args* args, onepass_needs* needs);
ONEPASS_API onepass_status onepass_moe(const onepass_moe_args* args,
                                       const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_MOE_H_ */
