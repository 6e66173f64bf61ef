// Hands out work that comes in phases, each of which needs the results of all before it.
//
// A phase has as many *shares* as the grid has blocks, and blocks draw numbered tickets for them.
// A block thus waits only for shares that running blocks have drawn. Unlike a barrier across the
// grid, that cannot hang where some blocks have no room to start.
#pragma once

#include <cstdint>

#include "device/counters.cuh"

namespace onepass {

// One thread of each block uses it. Its two counters start at zero, and are left so.
class PhaseQueue {
 public:
  struct Ticket {
    int phase;
    int share;
  };

  __device__ explicit PhaseQueue(int* counters) : drawn_(counters), finished_(counters + 1) {}

  [[nodiscard]] __device__ Ticket draw() const {
    int number;
    asm volatile("atom.relaxed.gpu.global.add.s32 %0, [%1], 1;"
                 : "=r"(number)
                 : "l"(drawn_)
                 : "memory");
    return {number / shares(), number % shares()};
  }

  // Returns once the stores of all earlier phases are visible.
  __device__ void wait_for(int phase) const {
    while (phase > 0 && load_counter(finished_) < phase * shares()) __nanosleep(20);
  }

  // This follows a barrier with the threads whose stores it publishes.
  __device__ void finish_share() const {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(finished_) : "memory");
  }

  // Each block ends with a ticket of the phase after the last, so the last of those is drawn once
  // no block has any more use for the counters.
  __device__ void leave(const Ticket& ticket) const {
    if (ticket.share + 1 < shares()) return;
    wait_for(ticket.phase);
    *drawn_ = *finished_ = 0;
  }

 private:
  __device__ static int shares() { return not_negative(gridDim.x); }

  int* drawn_;
  int* finished_;
};

}  // namespace onepass
