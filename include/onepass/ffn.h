/* The activation of a gated feed-forward layer. */
#ifndef ONEPASS_FFN_H_
#define ONEPASS_FFN_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/*   g   = min(gate, limit)
 *   u   = clamp(up, -limit, limit), plus 1 if `up_plus_one`
 *   a   = R(g / (1 + exp(-alpha * g)))
 *   out = R(a * u), then quantised if `scales` is given
 *
 * NaN passes through the clamps. The width I is a multiple of 8, and of 128 for FP8 output.
 * Activations are float16 or bfloat16, with a contiguous last axis and leading axes that reduce to
 * at most two strides. */
typedef struct onepass_swiglu_args {
  size_t struct_size;
  onepass_tensor gate_up; /* [..., 2 I], gate first; or [..., I], the gate alone, with `up`. */
  onepass_tensor up;      /* Optional [..., I]. */

  /* Optional index tensor [E], for inputs of shape [E, M, ...]: only the first counts[e] rows of
   * expert e are read or written. A count is clamped to [0, M]. */
  onepass_tensor counts;

  onepass_tensor out;    /* [..., I], in the input's type; e4m3 with `scales`. With `up`, it may be
                            `gate_up` itself. */
  onepass_tensor scales; /* Optional. See onepass_fp8_options. */
  float limit;           /* 0 stands for no limit. */
  float alpha;           /* 0 stands for 1. */
  bool up_plus_one;
  bool skip_activation_rounding; /* Keep `a` in float32. */
  bool skip_product_rounding;    /* Quantise a * u from float32. */
  onepass_fp8_options fp8;
} onepass_swiglu_args;

ONEPASS_API onepass_status onepass_swiglu_query(const onepass_swiglu_args* args,
                                                onepass_needs* needs);
ONEPASS_API onepass_status onepass_swiglu(const onepass_swiglu_args* args,
                                          const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_FFN_H_ */
