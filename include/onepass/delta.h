/* Linear attention by the delta rule: Kimi Delta Attention (KDA) and Gated DeltaNet. */
#ifndef ONEPASS_DELTA_H_
#define ONEPASS_DELTA_H_

#include "onepass/core.h"
#include "onepass/norm.h"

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
 * A sequence whose slot is -1 is padding: its outputs are zero and it touches no state. Rows in no
 * sequence are zero too. An empty sequence whose destination is its own slot leaves that slot as it
 * is; otherwise it copies its history there. Sequences may share a slot that they only read.
 *
 * Bad values (see core.h) are any other slot outside the pool, offsets that decrease or lie outside
 * [0, T], and a destination that another sequence reads or writes. */
typedef struct onepass_kda_prepare_args {
  size_t struct_size;
  onepass_tensor x;      /* [T, C], float16 or bfloat16, with any row stride. */
  onepass_tensor weight; /* [C, 4], contiguous, in x's type or float32. */
  onepass_tensor bias;   /* Optional [C], contiguous, in x's type or float32. */

  /* [slots, C, 3 or more] in x's type or float32, with any strides. Columns 0 to 2 hold the
   * history, oldest first; later columns are left alone. Updated in place. A float32 element is
   * read as R(it), which changes nothing that was stored from x. */
  onepass_tensor conv_states;

  onepass_tensor cu_seqlens;  /* Index tensor [N + 1]: where each sequence starts in x. */
  onepass_tensor slots;       /* Index tensor [N]: where each history is read. */
  onepass_tensor has_history; /* Bool or index tensor [N]: the slot is read only if above 0. */

  /* Optional index tensor [N]: where each new history goes, in place of `slots`. A destination
   * of -1 stores nothing. */
  onepass_tensor dst_slots;

  onepass_tensor q; /* [T, Hqk, 128] */
  onepass_tensor k; /* [T, Hqk, 128] */
  onepass_tensor v; /* [T, Hv, 128] */
  bool skip_activation;
  bool skip_qk_norm;
} onepass_kda_prepare_args;

ONEPASS_API onepass_status onepass_kda_prepare_query(const onepass_kda_prepare_args* args,
                                                     onepass_needs* needs);
ONEPASS_API onepass_status onepass_kda_prepare(const onepass_kda_prepare_args* args,
                                               const onepass_context* context);

/* The weights and options of a layer, which prefill and decode share. Each outer stage is optional,
 * so an engine can adopt the recurrence alone. Per token and V head h, which reads Q/K head
 * h / (Hv / Hqk), with a state S of 128 keys by 128 values:
 *
 *   q, k, v = R(silu(convolution)), as in onepass_kda_prepare    if `conv_weight` is given
 *   q, k    = each times rsqrt(its sum of squares + 1e-6)        unless `skip_qk_norm`
 *   g       = gate, which is at most 0                           without `a_log`
 *             lower_bound * sigmoid(A u)                         if `lower_bound` is not 0
 *             -A * softplus(u)                                   otherwise
 *   b       = sigmoid(beta)                                      unless `skip_beta_activation`
 *   S       = diag(exp(g)) S
 *   S      += k (b (v - S^T k))^T
 *   o       = R(scale * S^T q), though before a norm it keeps float32's range
 *   out     = R(N(o, norm_weight) * activation(z))               if `norm_weight` is given
 *
 * Here g is each key channel's log decay, u = gate + dt_bias, A = exp(a_log), and N is the norm of
 * norm.h. Weights are contiguous, in the activation type or float32. */
typedef struct onepass_delta_layer {
  size_t struct_size;
  onepass_tensor conv_weight; /* Optional [C, 4], with C = (2 Hqk + Hv) * 128. */
  onepass_tensor conv_bias;   /* Optional [C]. */
  onepass_tensor a_log;       /* Optional [Hv]. */
  onepass_tensor dt_bias;     /* Optional, with `a_log`: [Hv * 128], or [Hv] for a scalar gate. */
  onepass_tensor norm_weight; /* Optional [128]. */
  float scale;                /* Not 0; usually 1 / sqrt(128). */
  float lower_bound;          /* Negative, or 0. */
  float norm_eps;
  int32_t gate_activation; /* onepass_gate_activation, for z. */
  bool skip_qk_norm;
  bool skip_beta_activation;
} onepass_delta_layer;

/* The tokens of a call, packed along the first axis, and the pools that hold their sequences'
 * state. q, k, v, z and out share one type, float16 or bfloat16; gate and beta have that type or
 * float32. All of them may be slices of one projection, with contiguous rows of 128.
 *
 * A sequence whose slot in either pool is -1 is padding: its outputs are zero and it touches no
 * state. Rows in no sequence are zero too. An empty sequence touches no state.
 *
 * Bad values (see core.h) are any other slot outside its pool, offsets that decrease or lie outside
 * [0, T], and a slot that one sequence writes and another reads or writes. */
typedef struct onepass_delta_tensors {
  size_t struct_size;
  onepass_tensor q;    /* [T, Hqk, 128] */
  onepass_tensor k;    /* [T, Hqk, 128] */
  onepass_tensor v;    /* [T, Hv, 128], with Hv a multiple of Hqk. */
  onepass_tensor gate; /* [T, Hv, 128] for KDA, or [T, Hv] for Gated DeltaNet. */
  onepass_tensor beta; /* [T, Hv] */
  onepass_tensor z;    /* [T, Hv, 128]; only with `norm_weight`, where it is optional. */
  onepass_tensor out;  /* [T, Hv, 128] */

  /* [slots, Hv, 128 keys, 128 values], float32, bfloat16 or float16. Updated in place. Either of
   * the last two axes may be the contiguous one; all other strides are multiples of 16 bytes.
   * Rounding to 16 bits is stochastic, so that small changes add up, and yet reproducible. An
   * element beyond float16's range is stored as an infinity. */
  onepass_tensor states;

  /* With `conv_weight`: [slots, C, columns], in the types and strides of kda_prepare's. */
  onepass_tensor conv_states;

  onepass_tensor
      conv_slots; /* Optional index tensor [N], in place of each sequence's first slot. */

  onepass_padding_slot padding_slot; /* For the slots of both pools, checkpoints' included. */
} onepass_delta_tensors;

/* Prefill: everything between a delta layer's input and output projections, for N sequences.
 *
 * The convolution has the bits of onepass_kda_prepare's, but the normalised q and k are not
 * rounded. A sequence's bits depend neither on its batch mates nor, with float32 states, on being
 * cut into calls at multiples of 64 tokens.
 *
 * The CUDA backend keeps the state and all sums in float32, and feeds operands of the activation
 * type to its matrix products. A NaN can thus reach earlier tokens of its sequence, up to 31 back.
 */
typedef struct onepass_delta_mixer_args {
  size_t struct_size;
  const onepass_delta_layer* layer;
  const onepass_delta_tensors* tensors; /* The history is columns 0 to 2 of `conv_states`. */
  onepass_tensor cu_seqlens;            /* Index tensor [N + 1]. */
  onepass_tensor slots;                 /* Index tensor [N]. */
  onepass_tensor has_history; /* Bool or index tensor [N]: both pools are read only if above 0. */

  /* Optional index tensors [N, M], for prefix caching. After checkpoint_tokens[n][m] of its tokens
   * in this call, sequence n also stores its state and history to checkpoint_slots[n][m]. An entry
   * is unused if its count is -1 or 0, and for a pool if its slot is -1. Otherwise the count must
   * be a multiple of 64 within the sequence, and the slot one that nothing else in the call writes.
   */
  onepass_tensor checkpoint_tokens;
  onepass_tensor checkpoint_slots;
  onepass_tensor checkpoint_conv_slots; /* For `conv_states`; required with `conv_slots`. */

  /* Optional bool or index tensor [N, M]. An entry is also unused where this is not above 0. */
  onepass_tensor checkpoint_mask;

  /* Optional, in place of `checkpoint_tokens`: the row of q at which each checkpoint's history
   * starts, so that its count is this + 3 - cu_seqlens[n]. It needs `checkpoint_mask`, which alone
   * then makes an entry unused. */
  onepass_tensor checkpoint_history_rows;
} onepass_delta_mixer_args;

ONEPASS_API onepass_status onepass_delta_mixer_query(const onepass_delta_mixer_args* args,
                                                     onepass_needs* needs);
ONEPASS_API onepass_status onepass_delta_mixer(const onepass_delta_mixer_args* args,
                                               const onepass_context* context);

/* Decode and speculative verification: the same layer for up to M <= 8 tokens a request, in one
 * launch. The normalised q and k stay in float32. With float32 states, n tokens at once give the
 * bits of n single steps.
 *
 * Let a = accepted[r], from 1 to M, be how many tokens of request r's previous step were kept. It
 * starts from the state in slots[r][a - 1], and is padding if that or its slot in `conv_states` is
 * -1. It stores the state after token j to slots[r][j], unless that is -1. Its history is columns
 * a - 1 to a + 1 of `conv_states`, which has at least M + 2; the last two of those move to the
 * front, and its n inputs follow them. A request has at most M tokens. If it has none, or no slot,
 * its a may be anything. With a convolution, Hv / Hqk is at most 8.
 *
 * With `draft_states`, both pools are only read, so requests may share a slot. `slots` is then [N],
 * and `accepted` is absent. Request r starts from the state in slots[r] and from columns 0 to 2 of
 * its history. Its state and history after token j go to [draft_rows[r]][j] of `draft_states` and
 * `draft_conv_states`, unless that row is -1. Any other row outside them is a bad value, as is one
 * row for two requests. The row of padding, or of a request without tokens, may be anything. */
typedef struct onepass_delta_step_args {
  size_t struct_size;
  const onepass_delta_layer* layer;
  const onepass_delta_tensors* tensors;
  onepass_tensor slots;      /* Index tensor [N, M], or [N] for M = 1. */
  onepass_tensor cu_seqlens; /* Optional index tensor [N + 1]. Without it, T = N * M. */
  onepass_tensor accepted;   /* Optional index tensor [N]; 1 if absent. */

  /* Optional [rows, M, Hv, 128 keys, 128 values], with the type, the contiguous axis and the
   * alignment of `states`. */
  onepass_tensor draft_states;

  onepass_tensor draft_rows; /* With `draft_states`: index tensor [N]. */

  /* With `draft_states` and a convolution: [rows, M, C, 3] in the type of `conv_states`, with any
   * strides. Axes 1 and 3 may have one stride, so that a row is a window sliding over M + 2
   * columns. */
  onepass_tensor draft_conv_states;

  /* Optional index tensor [N, 1], for prefix caching with M = 1 and no drafts. Request r also
   * stores its new state and history to checkpoint_slots[r][0], unless that is -1. It must be a
   * slot that nothing else in the call uses. The other two are as in onepass_delta_mixer_args. */
  onepass_tensor checkpoint_slots;
  onepass_tensor checkpoint_conv_slots;
  onepass_tensor checkpoint_mask;

  /* The second halves of KDA's low-rank gates: optional [Hv * 128, 128] each, in the activation
   * type, with contiguous rows that start at multiples of 16 bytes. The tensors' `gate` or `z` is
   * then what the first half gave, in the activation type, with a stride of 0 from head to head if
   * they share it. It stands for R(it * transpose(the head's 128 rows of the weight)). */
  onepass_tensor gate_weight;
  onepass_tensor z_weight;
} onepass_delta_step_args;

ONEPASS_API onepass_status onepass_delta_step_query(const onepass_delta_step_args* args,
                                                    onepass_needs* needs);
ONEPASS_API onepass_status onepass_delta_step(const onepass_delta_step_args* args,
                                              const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_DELTA_H_ */
