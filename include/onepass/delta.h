/* Linear attention by the delta rule: Kimi Delta Attention (KDA) and Gated DeltaNet. */
#ifndef ONEPASS_DELTA_H_
#define ONEPASS_DELTA_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The causal convolution, SiLU and Q/K norm that precede the recurrence, over N packed sequences.
 * For a sequence of length L, let X[0..L-1] be its rows of x and X[-3..-1] its history, or zeros:
 *
 *   c[t] = bias + sum over j of weight[j] * X[t - 3 + j]
 *   y    = R(silu(c))
 *   q, k = R(y * rsqrt(sum of y^2 over the head + 1e-6));  v = y
 *   new history = X[L-3..L-1]
 *
 * The C = (2 Hqk + Hv) * 128 channels hold all Q heads, then all K heads, then all V heads.
 *
 * A sequence whose slot is outside the pool, such as -1, is padding: its outputs are zero and it
 * touches no state. Rows in no sequence are zero too. An empty sequence whose destination is its
 * own slot leaves that slot as it is; otherwise it copies its history there. Offsets are clamped to
 * [0, T]; if they decrease, the outputs are unspecified. Sequences may share a slot that they only
 * read, but no sequence's destination may be another's slot or destination. */
typedef struct onepass_kda_prepare_args {
  size_t struct_size;
  onepass_tensor x;      /* [T, C], float16 or bfloat16, with any row stride. */
  onepass_tensor weight; /* [C, 4], contiguous, in x's type or float32. */
  onepass_tensor bias;   /* Optional [C], contiguous, in x's type or float32. */

  /* [slots, C, 3 or more] in x's type, with any strides. Columns 0 to 2 hold the history, oldest
   * first; later columns are left alone. Updated in place. */
  onepass_tensor conv_states;

  onepass_tensor cu_seqlens;  /* Index tensor [N + 1]: where each sequence starts in x. */
  onepass_tensor slots;       /* Index tensor [N]: where each history is read. */
  onepass_tensor has_history; /* Bool or index tensor [N]: the slot is read only if above 0. */

  /* Optional index tensor [N]: where each new history goes, in place of `slots`. A destination
   * outside the pool stores nothing. */
  onepass_tensor dst_slots;

  onepass_tensor q; /* [T, Hqk, 128] */
  onepass_tensor k; /* [T, Hqk, 128] */
  onepass_tensor v; /* [T, Hv, 128] */
  bool skip_activation;
  bool skip_norm;
} onepass_kda_prepare_args;

ONEPASS_API onepass_status onepass_kda_prepare_query(const onepass_kda_prepare_args* args,
                                                     onepass_needs* needs);
ONEPASS_API onepass_status onepass_kda_prepare(const onepass_kda_prepare_args* args,
                                               const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_DELTA_H_ */
