/* Manifold-constrained hyper-connections: four residual streams in place of one. */
#ifndef ONEPASS_HYPER_H_
#define ONEPASS_HYPER_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* All that happens to a token's streams X between two sublayers. Either half may be left out.
 *
 * The write-back adds one sublayer's result:
 *
 *   X[j] = R(post[j] * update + sum over i of comb[i, j] * streams[i]); or just streams[j]
 *
 * The read makes the next one's input, and the weights for its write-back:
 *
 *   m         = weight * flat(X) / sqrt(mean(flat(X)^2) + streams_eps)
 *   pre       = sigmoid(m[0:4] * scale[0] + bias[0:4]) + mix_eps
 *   next_post = 2 * sigmoid(m[4:8] * scale[1] + bias[4:8])
 *   next_comb = softmax over each row of (m[8:24] * scale[2] + bias[8:24]) as 4 x 4, plus mix_eps
 *   h         = R(sum over i of pre[i] * X[i])
 *   out       = R(h / sqrt(mean(h^2) + norm_eps) * norm_weight); or just h
 *
 * next_comb then goes through `sinkhorn_rounds` rounds. Each divides it by its row sums plus
 * mix_eps, except the first, and then by its column sums plus mix_eps.
 *
 * After the last layer, the read has no write-back to prepare. With only the first 4 rows of
 * `weight` and `bias` and the first scale, it is DeepSeek V4's learned collapse. With none of the
 * three, pre is 1/4, which is GLM-5.3 Flash's mean.
 *
 * A token's bits depend on that token alone, and are the same whether the halves share a call or
 * not. On CUDA, `weight` enters the product as the sum of two 16-bit values; with float16 streams,
 * one beyond that type's range makes the results that depend on it NaN.
 *
 * D is a multiple of 8, up to 8192. Activations are float16 or bfloat16. Every tensor's rows are
 * contiguous, and except for `bias` and `scale` they start at multiples of 16 bytes. Only
 * `out_scales` may have any strides. */
typedef struct onepass_hyper_connection_args {
  size_t struct_size;
  onepass_tensor streams; /* [T, 4, D] */

  /* The write-back: all or none. */
  onepass_tensor update;      /* [T, D] */
  onepass_tensor post;        /* float32 [T, 4] */
  onepass_tensor comb;        /* float32 [T, 4, 4] */
  onepass_tensor new_streams; /* [T, 4, D]: X. It may be `streams` itself. */

  /* The read, if `out` is given. Its parameters are in the activation type or float32. */
  onepass_tensor weight;      /* [24, 4 D], [4, 4 D] or absent */
  onepass_tensor bias;        /* [24], [4] or absent */
  onepass_tensor scale;       /* [3], [1] or absent */
  onepass_tensor norm_weight; /* Optional [D] */
  onepass_tensor out;         /* [T, D]. It may be `update` itself. */

  /* With 24 rows of weights: like `post` and `comb`, and may be those themselves. */
  onepass_tensor next_post;
  onepass_tensor next_comb;

  float mix_eps;
  float streams_eps;
  float norm_eps;
  int32_t sinkhorn_rounds; /* With 24 rows of weights: from 1 to 1000. */

  /* Optional, with `out` and D % 128 == 0: `out` once more, quantised. See onepass_fp8_options. */
  onepass_tensor out_codes;  /* e4m3 [T, D] */
  onepass_tensor out_scales; /* With `out_codes`. */
  onepass_fp8_options fp8;
  int64_t multiply_by_inverse; /* As in onepass_swiglu_args. */
} onepass_hyper_connection_args;

ONEPASS_API onepass_status onepass_hyper_connection_query(const onepass_hyper_connection_args* args,
                                                          onepass_needs* needs);
ONEPASS_API onepass_status onepass_hyper_connection(const onepass_hyper_connection_args* args,
                                                    const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_HYPER_H_ */
