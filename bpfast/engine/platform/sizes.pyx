# Every tuned size, in one table. A target enters through its vector's LANES and its REGISTERS:
#
#     target          bytes in a vector   registers   tile, in rows by vectors
#     baseline (x86)  16                  16          6 by 2
#     baseline (Arm)  16                  32          6 by 4
#     avx2            32                  16          6 by 2
#     avx512          64                  32          6 by 4
#
# Some sizes also depend on the core. Those for x86 were timed, on Zen 5. Those for Arm are untimed,
# and scaled from them by these figures:
#
#     column      core                     line    first cache   second cache        fma units
#     ON_X86      Zen 5                    64 B    48 KiB        1 MiB               2
#     ON_ARM      Neoverse V1              64 B    64 KiB        1 MiB               4
#     ON_APPLE    M1, a performance core   128 B   128 KiB       12 MiB, for four    4

from bpfast.engine.platform.simd cimport LANES, ON_APPLE, ON_ARM, ON_X86, REGISTERS, real

# The caches.
cdef enum:
    CACHE_LINE = 64 * ON_X86 + 64 * ON_ARM + 128 * ON_APPLE
    # Half of the first cache: so much of a replica is prefetched.
    FETCHED_BYTES = 24000 * ON_X86 + 32000 * ON_ARM + 64000 * ON_APPLE
    # An array of up to this size stays in the second cache from one step to the next.
    CACHED_BYTES = 600000 * ON_X86 + 600000 * ON_ARM + 1800000 * ON_APPLE
    # So much of a source is kept on its way from memory.
    BYTES_AHEAD = 8192
    # So many of its values are converted at once, in the first cache.
    PIECE = 1024
    # Starting a thread takes as long as checking so many of them.
    STARTING_VALUES = 1 << 20
    # Bytes between two threads' memory: further than a prefetcher runs past an array's end.
    WORKER_GAP = 1 << 14
    # Doubles between two shards' losses, so that no prefetcher runs from one to the next.
    LOSS_SPACING = 64

# The tile and its cache blocks.
cdef enum:
    TILE_ROWS = 6
    # Vectors across a tile of several rows: as many as leave it six rows of registers.
    TILE_VECTORS = REGISTERS // 8
    # Vectors across a tile of one row, and rows in a tile of one vector: enough sums in flight to
    # hide an fma's latency.
    ROW_VECTORS = 8
    PANEL = ROW_VECTORS * LANES
    # Below this many rows, copying weights to a better layout costs more than it saves.
    FEW_ROWS = 4
    # Dot products with long rows of W beat transposing it for up to so many rows.
    MOST_DOTTED_ROWS = 15
    # The tile of dot products. It has at most LANES rows.
    DOT_ROWS = 2 + 2 * (REGISTERS // 32) * (LANES > 2)
    DOT_COLUMNS = 4
    # The sums of LANES rows of a layer that has at most half a vector of units, in whole tiles.
    MOST_DOTS = LANES * (LANES // 2 + DOT_COLUMNS)
    # Bits in a word that marks the terms which are not zero.
    MARKS = 64
    # Rows of B in a block. With as many columns of A, it has to fit the second cache.
    DEPTH = 512
    # A block of A may be deeper while it has no more values than this.
    SMALL_BLOCK = MARKS * DEPTH
    # Rows of a panel that are updated at once, while their gradient is in the first cache.
    CHUNK = 12
    # With up to so many rows, the update makes the gradient itself. More would hold up its chain.
    MOST_FUSED_ROWS = 4
    # Skipping zeros takes a band of chunks instead, to reuse what it brings to that cache.
    BAND = 20 * CHUNK
    # Rows of a weight matrix in a cache block: whole bands, and no more than DEPTH.
    BLOCK_UNITS = 2 * BAND
    # Rounding into pairs is paid back by a product of at least this size each way.
    LEAST_PAIRED = 32
    # The fewest rows that are both whole tiles and whole vectors, on every target.
    ORTHOGONAL_BAND = 48

# The values of an embedding that are made at once, which 16 registers hold with their maps.
cdef enum:
    EMBEDDED_VALUES = 3

# Skipping zeros.
cdef enum:
    # It has a price, which is paid back if at most this share of the terms is left, in a product
    # at least so wide and so deep. A tile of one row has too few sums in flight for four fma units.
    MOST_LIVE_PERCENT = 66 * ON_X86 + 40 * ON_ARM + 40 * ON_APPLE
    MOST_LIVE_PAIRS_PERCENT = 56
    LEAST_SKIPPED_VECTORS = 3
    LEAST_SKIPPED_DEPTH = 24
    # The share is estimated from so many vectors.
    SAMPLED_VECTORS = 16
    # A few rows take tiles of one row anyway, and wait for the weights that they read.
    MOST_LIVE_ALONE_PERCENT = 85
    # In a shard of fewer rows, a tile of one row has too few terms to pay for its start.
    LEAST_MARKED_ROWS = 16
    # Rows so many bytes apart lie on a page each, and MARKS of them overflow the address cache.
    # Apple's pages are 16 KiB.
    FAR_ROWS = 3072 * ON_X86 + 3072 * ON_ARM + 12288 * ON_APPLE

# Blocks of rows in training.
cdef enum:
    # A block's outputs and error signals should fit the second cache, within these bounds.
    BLOCK_BYTES = (1 * ON_X86 + 1 * ON_ARM + 3 * ON_APPLE) << 20
    LEAST_BLOCK = 640
    LARGEST_BLOCK = 1024
    # Past this many bytes a block shrinks to fit, so that very wide rows stay affordable.
    MOST_BLOCK_BYTES = 1 << 26
    # The sparsity term needs its layer's outputs twice. This much is kept, and the rest redone.
    KEPT_BYTES = 1 << 24

# Threads in training.
cdef enum:
    MOST_SHARDS = 16
    # Each shard's gradient is added to another's, which takes about this many rows to pay for.
    SHARD_ROWS = 48
    # In a layer of so many weights it takes more, and more threads can share the units instead.
    LARGE_LAYER = 4096
    LARGE_SHARD_ROWS = 128
    # Multiply-adds, in vectors, that a thread's part of a product needs to pay for a barrier.
    SHARED_WORK = 12000
    # With fewer rows for each panel, a thread spends most of a product waiting for its weights.
    LEAST_SHARED_ROWS = 8
    # A replica passes so many weights for the price of 100 values of a row: where it stays in the
    # second cache, and where it does not.
    CACHED_ODDS = 400
    OTHER_ODDS = 50

# Prediction.
cdef enum:
    # Enough rows to pay for packing the weights, and a multiple of every tile's height.
    PREDICT_ROWS = 192
    # So many blocks pay for packing all weights once, before the other threads start.
    LEAST_SHARING_BLOCKS = 8
    # Fewer rows read the user's weights in place, which a tile does nearly as fast.
    LEAST_PACKED_ROWS = 144
    # Skipping zeros needs the weights packed, to check them all. So many rows win that back.
    LEAST_CHECKED_ROWS = 3 * LANES * sizeof(real) // 8
    # Fewer rows take as long as these, since they wait for the weights.
    READING_ROWS = 6
    # With fewer rows each, threads divide the units instead, and read only their own weights.
    LEAST_OWN_ROWS = 48
    # A block of very wide rows shrinks to this.
    PREDICT_BYTES = 1 << 23
    # In multiply-adds of a vector. Below the first, giving up the GIL costs more than the work.
    # Waking a thread costs the caller the second. The third takes a slow core well under 100 ms.
    BRIEF_WORK = 20000
    WAKING_WORK = 100000
    SLICE_WORK = 40000000
    # On sparse rows, a first layer of more weights is scanned only by a call whose own work is at
    # least the scan's, divided by the second number.
    MOST_SCANNED_WEIGHTS = 1 << 20
    SCAN_ODDS = 4
