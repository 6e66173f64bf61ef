// The body of the kernels that run select_keys in one launch, at a cost that follows the real
// lengths.
//
// The kernel is persistent. It takes the tokens in *chunks* whose scores fit the workspace, by the
// lengths that their requests have and not by those that they have room for. A chunk has two
// phases, which phase_queue.cuh keeps apart: the scores, and then the lists, with a warp select for
// each token. The two use the same shared memory in turn.
//
//   Barrier         Arrive and wait   Completes when
//   __syncthreads   all warps         the block has its next share
//   named, a team   its warps         half of the team's remaining results are ready to be absorbed
//   __syncthreads   all warps         the share is done
//
// The scorer has barriers of its own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/select/phase_queue.cuh"
#include "ops/select/token_list.cuh"
#include "ops/select/warp_select.cuh"

namespace onepass::phases {

using Plan = ManyTokensSelection;

// ---- Choosing the chunks ------------------------------------------------------------------------

// The pitch that a request's scores need: 0 if none of its tokens has a choice to make.
__device__ inline int pitch_of(const SelectKeysParams& params, const Request& request) {
  const int pools = params.requests.pools_at(request.length - 1);
  return request.has_tokens() && pools > params.k ? round_up(pools, SelectKeysPlan::kTileKeys) : 0;
}

// A warp finds the chunk that starts at token `first`. Its rows all have the pitch of its longest
// request, so it ends before a request whose pitch would be too long for so many.
__device__ inline ScoreChunk chunk_from(const SelectKeysParams& params, float* scores, int room,
                                        int first) {
  const Requests& requests = params.requests;
  const int left = requests.tokens() - first;
  int end = requests.tokens();
#pragma unroll 1
  for (int index = lane_index(); index < requests.count(); index += kWarpSize) {
    const Request request = requests[index];
    const int pitch = request.end > first ? pitch_of(params, request) : 0;
    if (int64_t{pitch} * left <= room) continue;
    const int chunks = ceil_div(left, room / pitch);  // Equal ones leave no short one at the end.
    end = min(end, max(request.start, first + ceil_div(left, chunks)));
  }
  end = min_warp(end);
  int pitch = 0;
#pragma unroll 1
  for (int index = lane_index(); index < requests.count(); index += kWarpSize) {
    const Request request = requests[index];
    if (request.end > first && request.start < end) pitch = max(pitch, pitch_of(params, request));
  }
  return {.scores = scores, .pitch = max_warp(pitch), .first_token = first, .end_token = end};
}

// A block's share, and its place in the order of phases. A chunk without scores has only one.
struct Task {
  ScoreChunk chunk;
  int phase;
  int share;
  bool is_scoring;

  [[nodiscard]] __device__ bool is_past_end() const { return chunk.first_token == chunk.end_token; }

  // It lies in the scorer's spare bytes, which both phases leave alone.
  __device__ static Task& get() { return *dynamic_shared<Task>(); }
};

// A warp moves the task on to the block's next ticket, and waits until that may start.
__device__ inline void take_next_task(const SelectKeysParams& params, const PhaseQueue& queue,
                                      int room, Task task) {
  PhaseQueue::Ticket ticket{};
  if (lane_index() == 0) ticket = queue.draw();
#pragma unroll 1
  for (; task.phase < 0 || task.phase < from_lane(ticket.phase, 0); ++task.phase) {
    if (!task.is_scoring)
      task.chunk = chunk_from(params, task.chunk.scores, room, task.chunk.end_token);
    task.is_scoring = !task.is_scoring && task.chunk.pitch > 0;
  }
  __syncwarp();
  if (lane_index() > 0) return;
  task.share = ticket.share;
  Task::get() = task;
  if (task.is_past_end()) {
    queue.leave(ticket);
  } else {
    queue.wait_for(ticket.phase);
  }
}

// ---- The lists ----------------------------------------------------------------------------------

// With few and long rows, a *team* of warps takes each. Its size is a power of two.
__device__ inline int team_size(const Plan& plan, int rows, int pitch) {
  int size = 1;
  while (2 * size * rows <= plan.warps && 2 * size * plan.selection.capacity <= pitch) size *= 2;
  return size;
}

__device__ inline WarpSelect selection_of(const Plan& plan, int warp) {
  return {plan.selection, Plan::kReservedBytes + warp * plan.selection.memory_bytes()};
}

// Each of a team's warps takes a part of the row, and the first ends up with the result.
__device__ __forceinline__ WarpSelect select_as_team(const Plan& plan, int team_warps,
                                                     const float* scores, int count) {
  const int warp = uniform_warp_index();
  const int member = warp & (team_warps - 1);
  const int bits = __ffs(team_warps) - 1;
  const int each = round_up((count + team_warps - 1) >> bits, WarpSelectPlan::kBatch);
  WarpSelect selection = selection_of(plan, warp);
  selection.scan(scores, min(member * each, count), min((member + 1) * each, count));
#pragma unroll 1
  for (int distance = 1; distance < team_warps; distance *= 2) {
    if ((member & (2 * distance - 1)) == distance) selection.publish();
    named_barrier_sync(warp >> bits, team_warps);
    if ((member & (2 * distance - 1)) == 0) selection.absorb(selection_of(plan, warp + distance));
  }
  return selection;
}

// A share has tokens from all over the chunk, since later ones see more keys. Teams of several
// warps have at most one row each, so a member's memory is not reused while its leader reads it.
__device__ __forceinline__ void list_share(const SelectKeysParams& params, const Plan& plan,
                                           const ScoreChunk& chunk, int share) {
  const int shares = not_negative(gridDim.x);
  const int rows = ceil_div(chunk.end_token - chunk.first_token - share, shares);
  if (rows == 0 || uniform_warp_index() >= plan.warps) return;
  const int team_warps = uniform(team_size(plan, rows, chunk.pitch));
  const bool leads = (uniform_warp_index() & (team_warps - 1)) == 0;
#pragma unroll 1
  for (int row = uniform_warp_index() / team_warps; row < rows; row += plan.warps) {
    const int token = chunk.end_token - 1 - share - row * shares;
    const SelectedList list(params, token);
    const ListWriter<OneWarp> writer(params, list, token);
    const int count = uniform(list.visible_pools());
    const bool is_scored = count > params.k;
    const WarpSelect selection = is_scored
                                     ? select_as_team(plan, team_warps, chunk.of(token), count)
                                     : selection_of(plan, uniform_warp_index());
    if (!leads) continue;
    if (count < 0 || selection.has_nan()) [[unlikely]] {
      writer.store_bad_list();
      continue;
    }
    writer.store_rest();
    writer.store_all_pools(
        min(count, params.k), [&](int i) { return is_scored ? selection.columns()[i] : i; },
        selection.scratch());
    __syncwarp();
  }
}

// ---- The block ----------------------------------------------------------------------------------

// The whole block calls this. score_share(chunk, share) is the scorer, and `Memory` its shared
// memory, of which all from `found` on is free between two shares.
template <typename Memory, typename ScoreShare>
__device__ __forceinline__ void run(const SelectKeysParams& params, const Plan& plan, float* scores,
                                    int* counters, ScoreShare score_share) {
  static_assert(offsetof(Memory, spare) == 0 && sizeof(Task) <= sizeof(Memory::spare));
  static_assert(offsetof(Memory, found) <= Plan::kReservedBytes);
  if (block_index() == 0) report_bad_requests(params);
  const PhaseQueue queue(counters);
  const Task& task = Task::get();
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    if (uniform_warp_index() == 0)
      take_next_task(params, queue, plan.room,
                     is_first ? Task{.chunk = {.scores = scores}, .phase = -1} : task);
    __syncthreads();
    if (task.is_past_end()) return;
    if (task.is_scoring) {
      score_share(task.chunk, task.share);
    } else {
      list_share(params, plan, task.chunk, task.share);
    }
    __syncthreads();
    if (thread_index() == 0) queue.finish_share();
  }
}

}  // namespace onepass::phases
