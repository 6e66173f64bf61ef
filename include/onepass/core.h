/* Tensors, status codes and the calling convention that all onepass operations share.
 *
 * Each operation has an argument struct and two functions:
 *
 *   onepass_OP_query(&args, &needs)   checks the arguments and reports the scratch memory needed
 *   onepass_OP(&args, &context)       makes the same checks, then runs
 *
 * Start every struct zeroed, with `struct_size` set to its `sizeof`. Zero means "absent" or
 * "default" for each optional field, which is how a struct grows without breaking its callers. A
 * new field always lies beyond the earlier `sizeof`, never in its padding.
 *
 * All tensors of a call live on one device, and that device picks the backend. A CPU call returns
 * when it is done. A CUDA call enqueues its work on a stream; it never allocates, synchronises or
 * reads device memory on the host, so it can be captured in a graph.
 *
 * A tensor that a call writes may not share memory with another, unless its description says so.
 *
 * A bad length, slot or index is never silent. A CPU call refuses it by name. A CUDA call cannot
 * read it, so its kernel stays in bounds, gives NaN for the request that it belongs to, and reports
 * it: see onepass_check_bad_values. With the environment variable ONEPASS_CHECK=1, a CUDA call
 * outside a capture waits for its stream and refuses as a CPU call does.
 *
 * Below and in the other headers, R(x) rounds to the activation type (float16 or bfloat16), nearest
 * even. All other arithmetic is float32. An "index tensor" is int32 or int64.
 */
#ifndef ONEPASS_CORE_H_
#define ONEPASS_CORE_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ONEPASS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum onepass_status {
  ONEPASS_OK = 0,
  ONEPASS_INVALID_ARGUMENT = 1, /* The call breaks the operation's contract. */
  ONEPASS_UNSUPPORTED = 2,      /* A valid request that this build or GPU has no kernel for. */
  ONEPASS_CUDA_ERROR = 3,
  ONEPASS_INTERNAL_ERROR = 4,
  ONEPASS_EARLIER_BAD_VALUE = 5 /* See onepass_check_bad_values. This call itself did nothing. */
} onepass_status;

typedef enum onepass_dtype {
  ONEPASS_ABSENT = 0, /* Marks an optional tensor as not given. */
  ONEPASS_FLOAT32 = 1,
  ONEPASS_FLOAT16 = 2,
  ONEPASS_BFLOAT16 = 3,
  ONEPASS_FLOAT8_E4M3 = 4, /* The finite-only variant, e4m3fn. */
  ONEPASS_INT32 = 5,
  ONEPASS_INT64 = 6,
  ONEPASS_BOOL = 7, /* One byte. */
  ONEPASS_UINT8 = 8,
  ONEPASS_INT8 = 9
} onepass_dtype;

typedef enum onepass_backend { ONEPASS_CPU = 0, ONEPASS_CUDA = 1 } onepass_backend;

typedef struct onepass_device {
  int32_t backend; /* onepass_backend */
  int32_t index;   /* The CUDA device ordinal; 0 on the CPU. */
} onepass_device;

enum { ONEPASS_MAX_RANK = 6 };

/* A view of memory that the caller owns. Axes run from slowest to fastest. */
typedef struct onepass_tensor {
  void* data;
  int32_t dtype; /* onepass_dtype */
  int32_t rank;
  onepass_device device;
  int64_t shape[ONEPASS_MAX_RANK];
  int64_t strides[ONEPASS_MAX_RANK]; /* In elements; never negative. */
} onepass_tensor;

/* How values become FP8: each run of 128 in a row gets one scale, and value = code * scale.
 *
 *   scale = max(max |y|, amax_floor) / 448, rounded up to a power of two if `ue8m0`
 *   code  = e4m3(y / scale)
 *
 * A group that holds NaN or an infinity gets a NaN scale and NaN codes.
 *
 * The scales tensor states its own layout. As float32 [..., groups] it may have any strides, which
 * covers row-major, column-major and TMA-aligned scales. As int32 [..., ceil(groups / 4)] it packs
 * four UE8M0 exponents to a word, lowest byte first, with spare bytes zero and NaN as 255.
 *
 * Argument structs hold this one by value, so it cannot grow. */
typedef struct onepass_fp8_options {
  float amax_floor; /* At least 1e-20; 0 stands for 1e-10. */
  bool ue8m0;
} onepass_fp8_options;

/* A slot of a pool that an engine gives to all padding, as SGLang and vLLM do with slot 0. Wherever
 * a call names that slot, it then counts as -1. Each pool must have it. Argument structs hold this
 * one by value, so it cannot grow. */
typedef struct onepass_padding_slot {
  int32_t slot;
  bool is_set;
} onepass_padding_slot;

/* What a call needs besides its tensors. Both are 0 on the CPU. */
typedef struct onepass_needs {
  size_t struct_size;
  size_t workspace_bytes;
  size_t counter_bytes; /* At most ONEPASS_COUNTER_BYTES. */

  /* Set by the caller: the cudaStream_t that the call will run on. A stream of a green context has
   * only a part of the GPU, and so may need other scratch memory than the default stream. */
  void* stream;
} onepass_needs;

enum { ONEPASS_COUNTER_BYTES = 4096 };

/* Where a call runs. A null context means the default stream and no scratch memory. */
typedef struct onepass_context {
  size_t struct_size;
  void* stream; /* cudaStream_t */

  /* Device memory, aligned to 16 bytes. It may hold anything on entry. */
  void* workspace;
  size_t workspace_bytes;

  /* Device memory that the caller zeroes once and every call leaves at zero. Calls that may run
   * at the same time need separate counters. If this is null, a call that needs some gets them from
   * onepass_stream_counters, which may allocate. */
  void* counters;
  size_t counter_bytes;
} onepass_context;

/* The message of this thread's last failed call: the operation, the argument, what was expected
 * and what came. It stays valid until the thread's next failure. */
ONEPASS_API const char* onepass_last_error(void);

/* Lends ONEPASS_COUNTER_BYTES of counters to `stream` or, while that stream is being captured, to
 * the graph under capture, until that graph and its instances are destroyed. This may allocate,
 * but is safe during capture. A stream's block is not reclaimed when the
 * stream is destroyed, so a program that creates streams without end should keep its own. */
ONEPASS_API onepass_status onepass_stream_counters(onepass_device device, void* stream,
                                                   void** counters);

/* ONEPASS_OK if operations can run on `device`; otherwise onepass_last_error says why not. */
ONEPASS_API onepass_status onepass_check_device(onepass_device device);

/* The compute capability whose kernels and limits a usable GPU gets, as 10 * major + minor. It is
 * the GPU's own, unless another is being simulated. */
ONEPASS_API onepass_status onepass_compute_capability(onepass_device device, int32_t* capability);

/* ONEPASS_EARLIER_BAD_VALUE if a kernel on `device` has met a bad length, slot or index since the
 * last such status; onepass_last_error then names it. Every CUDA call outside a capture makes this
 * check first. It does not wait, so synchronise before it to cover all work, and call it yourself
 * after replaying graphs. */
ONEPASS_API onepass_status onepass_check_bad_values(onepass_device device);

/* Programmatic dependent launch, for the whole process. While it is on, a CUDA call's blocks may
 * start before the stream's previous kernel has ended. They wait for it before they touch any
 * tensor, except that matrix products, those of hyper_connection and route included, start to load
 * their weights and those weights' scales. So the kernel just before such a call must not write
 * them, nor any earlier one that may still be running. A graph keeps the setting of its capture.
 *
 * It starts off, unless the environment has ONEPASS_DEPENDENT_LAUNCH=1. */
ONEPASS_API void onepass_set_dependent_launch(bool enabled);
ONEPASS_API bool onepass_dependent_launch(void);

/* Caps what CUDA calls count on, for the whole process; 0 is no limit, as at the start. Use it when
 * other streams hold a part of the GPU, as an engine's communication does.
 *
 * `multiprocessors` sizes persistent grids and splits; it does not confine a call's blocks.
 * `cluster_size` counts thread blocks, and is rounded down to a power of two. A cluster starts only
 * when that many multiprocessors of one group are free, so a large one can wait for the other
 * stream to end. A call that cannot work with so small a cluster takes the least that it needs.
 * On Hopper that is as follows; on Blackwell only delta_step needs one, and before Hopper none
 * does:
 *
 *   delta_mixer, fp8_gate_up, fp8_ffn   2
 *   grouped_ffn, moe with many tokens   2
 *   delta_step with a convolution       the V heads of one Q/K head
 *   top_k, select_keys                  a block for each 2^19 candidates, as a power of two
 *
 * The limits change the order of sums and the scratch memory needed, so query again after setting
 * them. A graph keeps those of its capture. A green context's stream needs none: every call fits
 * the part of the GPU that its stream has. */
ONEPASS_API onepass_status onepass_set_gpu_limits(int32_t multiprocessors, int32_t cluster_size);

/* Reads the limits. Either pointer may be null. */
ONEPASS_API void onepass_gpu_limits(int32_t* multiprocessors, int32_t* cluster_size);

/* "major.minor.patch" */
ONEPASS_API const char* onepass_version(void);

/* The SHA-256 of the sources that this library was built from, in hexadecimal. */
ONEPASS_API const char* onepass_source_hash(void);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_CORE_H_ */
