"""The names of the compressors in a result."""

CODEC, XOR = "spike codec", "XOR, zstd"
ZSTD_BITS, XZ_BITS, XZ_INTERVALS = "packed bits, zstd", "packed bits, xz", "intervals, xz"
