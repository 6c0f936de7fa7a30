// This producer fills the rings for wide items on kvslice_int4. It copies the codes to the ring of
// keys, and unpacks the values from there.
#pragma once

#include "attention/int4/wide_stages.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

template <int kSize>
class CodeProducer {
 public:
  __device__ CodeProducer(const AttentionArgs& args, const RecentCache& recent, int kv_head,
                          PairItems items)
      : args_(args), recent_(recent), kv_head_(kv_head), items_(items) {}

  __device__ void run() {
#pragma unroll 1
    do {
      const int boundary = boundary_of(item());
      if (item().begin < boundary) fill_with_codes(boundary);
#pragma unroll 1
      for (int key = boundary; key < item().end; key += R::kKeys) fill_with_recent(key);
    } while (items_.advance(args_.plan));
  }

 private:
  using R = Ring<CodeTraits<kSize>>;
  using Rows = typename R::KeyTile;
  using Buffers = CodeBuffers<kSize>;
  static constexpr Int4Tile kTile{kSize};
  static constexpr int kVectors = kSize / kVectorBytes;  // A row of codes has this many.
  // The copies run this many stages ahead of the unpacking. The consumers may hold the other
  // buffers.
  static constexpr int kAhead = R::kKeyDepth - 2;

  __device__ const WorkItem& item() const { return items_.current(); }

  // This is a tile's place in the cache, before its block is checked.
  struct Place {
    int block;
    uint32_t slot;
  };

  // Lane i finds tile i of a group, and does not wait for the load. A group is filled up with the
  // item's last tile, which the consumers then mask.
  __device__ Place look_up(int group, int boundary) const {
    const int tile = group * Buffers::kGroupTiles + thread_index() % Buffers::kGroupTiles;
    const auto [column, slot] =
        divide(min(item().begin + tile * kInt4Tokens, boundary - 1), args_.block_size);
    return {entry(args_.table, item().request, column), slot};
  }

  __device__ void fill_with_codes(int boundary) {
    const int count = Buffers::stages(boundary - item().begin);
    Place next = look_up(0, boundary);
    pdl_wait();
    uint64_t own_tile;
    const uint32_t first_buffer = key_buffers_;
#pragma unroll 1
    for (uint32_t stage = 0; stage < count + kAhead; ++stage) {
      if (stage < count) {
        if (__builtin_expect(stage % Buffers::kGroupStages == 0, 0)) {
          own_tile = reinterpret_cast<uint64_t>(
              address(args_.key, max(checked(args_.blocks, next.block), 0), 0, kv_head_) +
              next.slot / kInt4Tokens * kTile.bytes());
          next = look_up(stage / Buffers::kGroupStages + 1, boundary);
          copy_centers(own_tile);
        }
        copy_codes(own_tile, stage);
      }
      if (stage >= kAhead) unpack_values(first_buffer + Buffers::of_stage(stage - kAhead));
    }
  }

  __device__ static const char* tile_of(uint64_t own_tile, int lane) {
    return reinterpret_cast<const char*>(
        __shfl_sync(kAllLanes, own_tile, lane, Buffers::kGroupTiles));
  }

  __device__ void copy_centers(uint64_t own_tile) {
    constexpr int kTeam = kWarpgroup / Buffers::kGroupTiles;
    const char* const tile = tile_of(own_tile, thread_ / kTeam);
    R::await_empty(kKeyRing, key_buffers_);
    copy_rows<kTeam, 2>(tile + kTile.center());
    R::release(kKeyRing, key_buffers_);
    R::full(kKeyRing, key_buffers_++).arrive_after_copies();
  }

  __device__ void copy_codes(uint64_t own_tile, uint32_t stage) {
    constexpr int kTeam = kWarpgroup / Buffers::kTiles,
                  kScaleBytes = kTile.bytes() - kTile.scales();
    const char* const tile = tile_of(own_tile, stage * Buffers::kTiles + thread_ / kTeam);
    R::await_empty(kKeyRing, key_buffers_);
    copy_rows<kTeam, kInt4Tokens>(tile);
    const uint32_t byte = thread_ * sizeof(uint32_t);
    if (kTeam * sizeof(uint32_t) == kScaleBytes || byte < kScaleBytes) {
      copy_word_async(shared_address(R::scales(key_buffers_)) + byte,
                      tile + kTile.scales() + byte % kScaleBytes, true);
    }
    R::full(kKeyRing, key_buffers_++).arrive_after_copies();
  }

  // Each team of `kTeam` threads copies `kRows` adjacent rows of bytes, below the previous team's.
  template <int kTeam, int kRows>
  __device__ void copy_rows(const char* from) const {
    const uint32_t own = thread_ % kTeam;
    const uint32_t to = shared_address(R::stage(kKeyRing, key_buffers_)) +
                        Rows::offset(thread_ / kTeam * kRows + own / kVectors, own % kVectors);
    from += own * kVectorBytes;
#pragma unroll
    for (int done = 0; done < kRows * kVectors; done += kTeam) {
      copy_async(Rows::right_of(Rows::below(to, done / kVectors), done % kVectors),
                 from + done * kVectorBytes, true);
    }
  }

  // Turns the low bits of the codes into their levels in bfloat16.
  __device__ void unpack_values(uint32_t buffer) {
    using Order = VectorOrder<CodeTraits<kSize>, kValueRing>;
    constexpr int kPassRows = kWarpgroup / kVectors;
    const uint32_t row = thread_ / kVectors, vector = thread_ % kVectors;
    const char* const from = R::stage(kKeyRing, buffer) + Rows::offset(row, vector);
    char* const to = R::stage(kValueRing, value_buffers_);
    const uint32_t first = R::Stage::offset(row, Order::place(2 * vector));
    R::await_full(kKeyRing, buffer);
    convert_vectors<R::kKeys / kPassRows>(
        [&](int pass) { return from + pass * kPassRows * Rows::kRowBytes; },
        [&] { R::await_empty(kValueRing, value_buffers_); },
        [&](int pass, const Fragment& codes) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            Fragment levels;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const uint32_t word = codes.at[2 * half + i / 2] & kValueMask * 0x01010101;
              levels.at[i] = centered_codes<__nv_bfloat16, kInt4ValueBits>(
                  __byte_perm(word, 0, i % 2 ? 0x4342 : 0x4140), 0, value_sign(row));
            }
            const uint32_t place =
                R::Stage::right_of(first, Order::place(half)) + pass * kPassRows * kLineBytes;
            store(reinterpret_cast<uint32_t*>(to + place), levels);
          }
        });
    R::full(kValueRing, value_buffers_++).arrive();
    R::release(kKeyRing, buffer);
  }

  // Each team of threads copies 16 keys and their values, so it needs one entry of the table.
  __device__ void fill_with_recent(int first_key) {
    constexpr int kTeam = kWarpgroup * kMmaKeys / R::kKeys, kPassRows = kTeam / (2 * kVectors);
    const uint32_t thread = thread_index(), vector = thread % (2 * kVectors);
    const uint32_t row = thread / kTeam * kMmaKeys + thread % kTeam / (2 * kVectors);
    const int key = first_key + row;
    const int rows = item().end - key;
    const int cached_rows = recent_.own_key.data ? min(item().context - key, rows) : rows;
    const Division slot = divide(key, recent_.block_size);
    const int block = cached_rows > 0 ? checked(recent_.blocks,
                                                entry(recent_.table, item().request, slot.quotient))
                                      : -1;
    const int token = key + item().first_token + 1 - item().first_limit;
    // Rows past the item's end become zeros, because the cache may hold NaN there.
    const auto copy = [&](const PagedCache& cache, const PagedCache& own, auto place) {
      const char* cached =
          address(cache, max(block, 0), slot.remainder, kv_head_) + vector * kVectorBytes;
      const char* given =
          address(own, 0, 0, kv_head_) + int64_t{token} * own.slot + vector * kVectorBytes;
#pragma unroll
      for (int i = 0; i < kMmaKeys; i += kPassRows) {
        const bool is_own = i >= cached_rows && i < rows;
        copy_async(place(i), is_own ? given : cached, is_own || (i < rows && block >= 0));
        cached += kPassRows * cache.slot, given += kPassRows * own.slot;
      }
    };
    pdl_wait();

    for (int part : {0, 1}) R::await_empty(kKeyRing, key_buffers_ + part);
    const uint32_t keys = shared_address(R::stage(kKeyRing, key_buffers_ + vector / kVectors)) +
                          Rows::offset(row, vector % kVectors);
    copy(recent_.key, recent_.own_key, [&](int i) { return Rows::below(keys, i); });
    for (int part : {0, 1}) {
      R::release(kKeyRing, key_buffers_ + part);
      R::full(kKeyRing, key_buffers_ + part).arrive_after_copies();
    }
    key_buffers_ += 2;

    R::await_empty(kValueRing, value_buffers_);
    const uint32_t values =
        shared_address(R::stage(kValueRing, value_buffers_)) + R::Stage::offset(row, vector);
    copy(recent_.value, recent_.own_value, [&](int i) { return R::Stage::below(values, i); });
    R::full(kValueRing, value_buffers_++).arrive_after_copies();
  }

  const AttentionArgs& args_;
  const RecentCache& recent_;
  const int kv_head_;
  const uint32_t thread_ = thread_index();
  PairItems items_;
  // These count the buffers that have been filled in each ring.
  uint32_t key_buffers_ = 0, value_buffers_ = 0;
};

}  // namespace kvslice
