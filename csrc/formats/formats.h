// These are the cache formats. vllm_kvslice/formats.py has an object for each, and a test checks
// that the two agree.
#pragma once

#include <cstdint>

namespace kvslice {

// The ops receive a format as its number in this enum.
enum class CacheFormat { kFloat32, kFloat16, kBfloat16, kE4M3, kE5M2, kInt8, kK8V4 };

// The codec is the code that writes and reads a format. The first two are in formats/codec.cuh,
// and the third is in formats/compact.cuh.
enum class CodecKind { kCopy, kFp8, kCompact };

struct FormatTraits {
  CodecKind codec;
  int key_bits, value_bits;  // These count the bits of one element.
  int scale_bytes;           // A token's key and value store their scales in this many bytes.
  int max_head_size;         // This is 0 if the attention kernel cannot read the format.

  // Returns the bytes that the key and the value of one token and KV head take together.
  constexpr int token_bytes(int head_size) const {
    return (key_bits + value_bits) * head_size / 8 + scale_bytes;
  }

  constexpr bool takes_head_size(int64_t size) const {
    return size >= 64 && size <= max_head_size && (size & (size - 1)) == 0;
  }
};

constexpr FormatTraits kFormats[] = {
    {CodecKind::kCopy, 32, 32, 0, 0},     // kFloat32
    {CodecKind::kCopy, 16, 16, 0, 512},   // kFloat16
    {CodecKind::kCopy, 16, 16, 0, 512},   // kBfloat16
    {CodecKind::kFp8, 8, 8, 0, 512},      // kE4M3
    {CodecKind::kFp8, 8, 8, 0, 0},        // kE5M2
    {CodecKind::kCompact, 8, 8, 8, 256},  // kInt8
    {CodecKind::kCompact, 8, 4, 8, 256},  // kK8V4
};

constexpr FormatTraits traits_of(CacheFormat format) { return kFormats[static_cast<int>(format)]; }

}  // namespace kvslice
