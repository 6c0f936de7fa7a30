// These are the cache formats. vllm_kvslice/formats.py has an object for each, and a test checks
// that the two agree.
#pragma once

#include <cstdint>

namespace kvslice {

// The ops receive a format as its number in this enum.
enum class CacheFormat { kFloat32, kFloat16, kBfloat16, kE4M3, kE5M2, kInt8, kK8V4, kInt4 };

// The codec is the code that writes and reads a format. The first two are in formats/codec.cuh,
// the third is in formats/compact.cuh, and the fourth is in formats/int4.cuh.
enum class CodecKind { kCopy, kFp8, kCompact, kTiled };

struct FormatTraits {
  CodecKind codec;
  int key_bits, value_bits;  // These count the bits of one element.
  int scale_bytes;           // A token's key and value store their scales in this many bytes.
  int max_head_size;         // This is 0 if the attention kernel cannot read the format.
  int tile_tokens = 16;      // This must divide the block size.
  int center_bits = 0;       // A tile's centre has this many bits an element.
  int recent_tokens = 0;     // Up to this many latest tokens are read from a second cache.

  // Returns whether one tensor of bytes holds both the keys and the values.
  constexpr bool is_one_tensor() const {
    return codec == CodecKind::kCompact || codec == CodecKind::kTiled;
  }

  // Returns the bytes that the key and the value of one token and KV head take together.
  constexpr int token_bytes(int head_size) const {
    const int center = center_bits * head_size / tile_tokens;
    return ((key_bits + value_bits) * head_size + center) / 8 + scale_bytes;
  }

  constexpr bool takes_head_size(int64_t size) const {
    return size >= 64 && size <= max_head_size && (size & (size - 1)) == 0;
  }
};

constexpr FormatTraits kFormats[] = {
    {CodecKind::kCopy, 32, 32, 0, 0},               // kFloat32
    {CodecKind::kCopy, 16, 16, 0, 512},             // kFloat16
    {CodecKind::kCopy, 16, 16, 0, 512},             // kBfloat16
    {CodecKind::kFp8, 8, 8, 0, 512},                // kE4M3
    {CodecKind::kFp8, 8, 8, 0, 0},                  // kE5M2
    {CodecKind::kCompact, 8, 8, 8, 256},            // kInt8
    {CodecKind::kCompact, 8, 4, 8, 256},            // kK8V4
    {CodecKind::kTiled, 5, 3, 4, 256, 64, 16, 96},  // kInt4
};

constexpr FormatTraits traits_of(CacheFormat format) { return kFormats[static_cast<int>(format)]; }

}  // namespace kvslice
