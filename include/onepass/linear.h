/* Linear layers: any for the few tokens of a decode step, and FP8 ones for a prompt too. */
#ifndef ONEPASS_LINEAR_H_
#define ONEPASS_LINEAR_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With more tokens, every weight must be FP8. For the others, a GEMM library is then faster. */
enum { ONEPASS_MAX_LINEAR_TOKENS = 64 };

enum { ONEPASS_MAX_PROJECTIONS = 4 };

/* One weight of a call, and its result. With G groups, which is how a weight for each head is
 * given, `weight`, `scales` and `bias` have a leading axis of G, and `out` is [..., G, N]. */
typedef struct onepass_projection {
  onepass_tensor weight; /* [N, K], in x's type, float32 or float8_e4m3fn. */
  onepass_tensor scales; /* For FP8: [ceil(N / 128), K / 128], otherwise as in ffn.h. */
  onepass_tensor bias;   /* Optional [N], contiguous, in x's type or float32. */
  onepass_tensor out;    /* [..., N], in x's type or float32, with contiguous rows. */
} onepass_projection;

/* Up to four products of the same tokens, with the steps that precede them:
 *
 *   y   = R(N(x, norm_weight))                  if `norm_weight` is given, with N as in norm.h
 *   y   = y quantised as `fp8` describes        for each FP8 weight, and not for the others
 *   out = y * transpose(weight) + bias          summed in float32, and rounded once to out's type
 *
 * With groups, each has its own part of x, which the norm takes as a row.
 *
 * Up to ONEPASS_MAX_LINEAR_TOKENS tokens, an element's bits depend on its token and its row of the
 * weight alone: not on the number of tokens, the other projections or the GPU's size. With more, y
 * is the same, but on CUDA the product is P of onepass_fp8_gate_up: a group's dot product has about
 * 14 bits, and the order of the sum depends on the shapes, out's layout and the GPU's size. */
typedef struct onepass_linear_args {
  size_t struct_size;

  /* [..., K], or [..., G, K] for groups; float16 or bfloat16. The leading axes hold the tokens. K
   * is a multiple of 8, and of 128 with an FP8 weight. The rows of x and of each weight are
   * contiguous, and start at multiples of 16 bytes. */
  onepass_tensor x;

  /* The first is required. The others end at the first whose weight is absent. */
  onepass_projection projections[ONEPASS_MAX_PROJECTIONS];

  /* Optional [K], in x's type or float32. It is contiguous, and starts at a multiple of 16 bytes.
   */
  onepass_tensor norm_weight;
  float norm_eps;
  bool unit_offset;         /* The norm multiplies by 1 + norm_weight. */
  bool multiply_by_inverse; /* As in onepass_swiglu_args. */
  onepass_fp8_options fp8;
} onepass_linear_args;

ONEPASS_API onepass_status onepass_linear_query(const onepass_linear_args* args,
                                                onepass_needs* needs);
ONEPASS_API onepass_status onepass_linear(const onepass_linear_args* args,
                                          const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_LINEAR_H_ */
