#pragma once
#include <cstdlib>
#ifdef ONEPASS_TRACE
namespace onepass { static __constant__ long long* trace_buffer; }
#define TRACE(i) do { if (threadIdx.x % 32 == 0) trace_buffer[(blockIdx.x * 4 + threadIdx.x / 32) * 16 + i] = clock64(); } while (0)
#define TRACE_SETUP() do { static bool done; if (!done) { done = true; void* p = (void*)atoll(getenv("TRACE_PTR")); cudaMemcpyToSymbol(trace_buffer, &p, 8); } } while (0)
#else
#define TRACE(i) do {} while (0)
#define TRACE_SETUP()
#endif
