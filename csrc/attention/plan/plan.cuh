// The planner turns a step's lengths and block table into each partition's work items.
#pragma once

#include "attention/plan/balance.cuh"
#include "attention/plan/sharing.cuh"

namespace kvslice {

// Returns whether the query starts are ascending and within their limits. If not, it reports a
// fault.
__device__ inline bool check_query_starts(const PlanArgs& args) {
  bool is_faulty = false;
  for (int r = threadIdx.x; r <= args.shape.requests; r += blockDim.x) {
    const int64_t start = query_start(args, r), lowest = r ? max(query_start(args, r - 1), 0) : 0;
    const int64_t highest =
        min(r ? lowest + args.shape.max_query_len : INT_MAX, int64_t{args.shape.tokens});
    if (start >= lowest && start <= highest) continue;
    is_faulty = true;
    store(args.query_starts.fault, Pack<Fault, 1>{{{start, 0, 1}}});
  }
  return !__syncthreads_or(is_faulty);
}

// Lists tiles for the keys that a request does not share. These are the keys after its shared ones
// or, with `before_shared`, those between the start of its window and its shared ones.
__device__ inline void list_own_tiles(const PlanArgs& args, Tiles& tiles, bool has_sharing,
                                      bool before_shared) {
  const StepShape& shape = args.shape;
  const Costs costs{shape};
  const auto request_item = [&](int r, const Request& request) {
    int begin = request.first_key(shape), end = before_shared ? 0 : request.length;
    if (has_sharing && forest().covered[r] > request.first_column(shape)) {
      if (before_shared) {
        end = request.first_column(shape) * shape.block_size;
      } else {
        begin = forest().covered[r] * shape.block_size;
      }
    }
    const int tokens = begin < end ? request.tokens : 0;
    return WorkItem{r, begin, end, 0, tokens, request.first_token, request.length - tokens + 1};
  };
  const int64_t total = prefix_sum(
      shape.requests,
      [&](int r) {
        const int tokens = request_item(r, Request(args, r)).tokens;
        return pair_of(costs.tiles(tokens), tokens);
      },
      [&](int r, int64_t before) {
        forest().first[r] = {tiles.count + low_of(before), tiles.members + high_of(before)};
      });
  for_each_token(args, [&](int r, const Request& request, int i) {
    WorkItem item = request_item(r, request);
    if (!item.tokens) return;
    if (i == 0 && !before_shared) tiles.keys_attended += item.end - request.first_key(shape);
    const int tile_tokens = costs.tile_tokens(item.tokens);
    const int tile = forest().first[r].tile + i / tile_tokens;
    item.first_member = forest().first[r].member + i;
    item.first_token += i, item.first_limit += i;
    args.plan.members[item.first_member] = {item.first_token, tile};
    if (i % tile_tokens) return;
    // A tile reads only the keys that its tokens see, but at least one.
    item.tokens = min(tile_tokens, item.tokens - i);
    item.end = min(item.end, item.first_limit + item.tokens - 1);
    item.begin = min(max(item.begin, item.first_limit - shape.window), item.end - 1);
    if (shape.is_int4()) {
      item.boundary = request.boundary(args);
      if (request.tokens > args.recent_tokens) item.context = request.length - request.tokens;
    }
    args.plan.tiles[tile] = item;
  });
  tiles.add_level(low_of(total), high_of(total));
}

// Gives each token adjacent rows of the workspace, one for each of its work items, and lists the
// tokens for the combine kernel. On entry, `Member::partial` holds the index of the member's tile.
__device__ inline void assign_partials(const PlanArgs& args, const Tiles& tiles) {
  const Plan& plan = args.plan;
  __shared__ int longest_combination;
  if (threadIdx.x == 0) longest_combination = 0;
  for_each(0, args.shape.tokens, [&](int token) { plan.token_partials[token] = 0; });
#pragma unroll 1
  for (int level = 0; level < tiles.levels; ++level) {
    const int* ends = Tiles::level_ends();
    for_each(level ? ends[level - 1] : 0, ends[level], [&](int i) {
      Member& member = plan.members[i];
      const int splits = plan.tile_splits[member.partial];
      member.partial = plan.token_partials[member.token];
      plan.token_partials[member.token] += splits;
    });
  }
  const int64_t total = prefix_sum(
      args.shape.tokens,
      [&](int token) {
        const int count = plan.token_partials[token];
        return count == 1 ? 0 : pair_of(count, 1);
      },
      [&](int token, int64_t before) {
        const int count = plan.token_partials[token];
        plan.token_partials[token] = count == 1 ? -1 : low_of(before);
        if (count == 1) return;
        plan.combinations[high_of(before)] = {token, low_of(before), count};
        atomicMax(&longest_combination, count);
      });
  for_each(0, tiles.members,
           [&](int i) { plan.members[i].partial += plan.token_partials[plan.members[i].token]; });
  if (threadIdx.x > 0) return;
  const int offset = reinterpret_cast<int*>(plan.members) - reinterpret_cast<int*>(plan.header);
  *plan.header = {high_of(total), longest_combination, plan.partitions, plan.first_items(), offset};
}

__device__ inline void count_keys(int64_t* counts, const Tiles& tiles) {
  const int64_t own[] = {tiles.keys_attended, tiles.keys_attended - tiles.keys_saved};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    unsigned long long sum = own[i];
    for (int delta = 1; delta < kWarp; delta *= 2) sum += __shfl_xor_sync(kAllLanes, sum, delta);
    if (threadIdx.x % kWarp == 0 && sum) {
      atomicAdd(reinterpret_cast<unsigned long long*>(counts) + i, sum);
    }
  }
}

__global__ void __launch_bounds__(kMaxPlanThreads)
    plan_step(const __grid_constant__ PlanArgs args) {
  Tiles tiles;
  if (check_query_starts(args)) {
    if (args.plan.max_shared_members) SharingSearch(args, tiles).run();
    const bool has_sharing = tiles.count > 0;
#pragma unroll 1
    for (int before = has_sharing && args.shape.window < kMaxLength; before >= 0; --before) {
      list_own_tiles(args, tiles, has_sharing, before);
    }
  }
  // Counting first frees the counts' registers for the balancer.
  if (args.key_counts) count_keys(args.key_counts, tiles);
  Balancer(args, tiles.count).run();
  assign_partials(args, tiles);
  __threadfence();  // Later kernels read the plan before their PDL wait, so publish it now.
}

}  // namespace kvslice
