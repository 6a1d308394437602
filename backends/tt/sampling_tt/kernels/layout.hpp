// What the host and the kernels agree on. _layout.py is the host's side of it.
#pragma once

#include "io.hpp"
#include "real.hpp"

namespace sampling {

constexpr uint32_t kChunk = 32;  // tokens in one row of a tile, and in one word of a bitset
constexpr uint32_t kGroupChunks = 16;
constexpr uint32_t kGroup = kChunk * kGroupChunks;
constexpr uint32_t kTail = 128;
constexpr uint32_t kMaxStopIds = 128;
constexpr uint32_t kMaxBadWords = 128;
constexpr uint32_t kBadWordLength = 16;
constexpr uint32_t kNone = ~0u;

enum Status : uint32_t { kOk, kNan, kEmpty, kIdle };

// A row's entry in the row table is its slot, shifted up over these bits; kNone is an idle row.
constexpr uint32_t kSlotShift = 8;
constexpr uint32_t kScanAdjusts = 1 << 0;  // if not, no adjustment raises a logit, so raw ones are bounds
constexpr uint32_t kScanHashes = 1 << 1;
constexpr uint32_t kScanWeights = 1 << 2;
constexpr uint32_t kScanRaw = 1 << 3;
constexpr uint32_t kRowTableHeader = 16;  // words; the first is this chip's shard

// Bits of Settings::flags.
constexpr uint32_t kRepetition = 1 << 0;
constexpr uint32_t kCountPenalties = 1 << 1;
constexpr uint32_t kBiased = 1 << 2;
constexpr uint32_t kBans = 1 << 3;
constexpr uint32_t kGreedy = 1 << 4;
constexpr uint32_t kRepetitionAfterCounts = 1 << 5;
constexpr uint32_t kBiasAfterPenalties = 1 << 6;
constexpr uint32_t kMinPAfterTopP = 1 << 7;

// Multiplies by mantissa * 2^exponent, where the mantissa's top bit is set.
struct Factor {
    uint32_t mantissa;
    int32_t exponent;
};

struct alignas(128) Settings {
    uint32_t flags;
    uint32_t top_k;     // 0 is off
    Factor top_p_cut;   // a mantissa of 0 is off
    uint32_t min_p;     // -log2(min_p), with 24 bits of fraction; kNone is off
    Factor lead_scale;  // log2(e) / temperature
    Real inverse_temperature, repetition, inverse_repetition, frequency, presence;
    uint32_t logprobs;  // kNone is off
    uint32_t min_tokens, stop_id_count, bad_word_count;
};

struct alignas(128) Progress {
    uint32_t seed_low, seed_high, prompt_length, output_length;
};

// A slot is one page of the state. It starts with these, and goes on with the arrays below.
struct Header {
    Settings settings;
    Progress progress;
};
constexpr uint32_t kTailOffset = sizeof(Header);  // a ring: output token i lies at i % kTail
constexpr uint32_t kStopIdsOffset = kTailOffset + 4 * kTail;
constexpr uint32_t kBadWordsOffset = kStopIdsOffset + 4 * kMaxStopIds;  // right-aligned, after kNones
constexpr uint32_t kArraysOffset = kBadWordsOffset + 4 * kMaxBadWords * kBadWordLength;

// Each has a word for every chunk of this chip's shard, but kCounts has one for every token.
enum Array : uint32_t {
    kAllowed,
    kHasBias,
    kBiasStart,  // how many biased tokens come before the chunk
    kSeen,       // a chunk's counts mean something only if its word here is not 0
    kCounts,     // twice the count in the output, plus 1 if in the prompt
    kBiasValues = kCounts + kChunk,
};

// What the scan leaves for each group. Two sets follow the arrays: of adjusted logits, and of raw ones.
struct GroupSummary {
    uint32_t best;
    uint32_t has_nan;
    uint32_t weight;  // relative to `best`, with 22 bits of fraction
    uint32_t least_hash;
};

// Tiled logits. Row r of the batch is line r * line_stride + line_offset, and 32 lines share a band of tiles.
struct Tiles {
    Buffer buffer;
    uint32_t band_tiles, line_stride, line_offset;

    bool is_float32() const { return buffer.page_size == 4096; }
    uint32_t line(uint32_t row) const { return row * line_stride + line_offset; }
    uint32_t page(uint32_t row, uint32_t chunk) const { return line(row) / 32 * band_tiles + chunk; }
};

// Row-major words. Row r of the batch is in page r * page_stride + page_offset.
struct Words {
    Buffer buffer;
    uint32_t page_stride, page_offset, length;
};

enum Stage : uint32_t {
    kWhole,      // these logits are the whole vocabulary's
    kSummarise,  // they are one shard's: write its candidates
    kMerge,      // draw among all shards' candidates
};

// One list serves every kernel. An absent tensor has a page size of 0.
struct Arguments {
    uint32_t cores, workers;
    uint32_t vocab_size, shard_width, shards, max_rows, max_logprobs, processed_logprobs;
    uint32_t array_pitch, max_biased_ids, summaries_offset, summary_groups, shortlists_offset;
    Buffer state, row_table;

    uint32_t rows, rows_per_item, item_groups, helped, parts, stage, adjust, commit, keep_nans;
    Tiles logits, raw, adjusted;
    uint32_t masked;
    Words grammar;

    Buffer tokens, status, logprobs, ranks, top_ids, top_logprobs;
    uint32_t positions, position;  // of `verify`; 0 for a step, and while a shard is summarised
    Buffer drafts, lengths;
    Buffer own_candidates, all_candidates;

    Words appended;  // a page stride of 0: one page with a token for each row
    uint32_t undo;
    Buffer blocks;
    uint32_t block_count;

    uint32_t array_offset(Array array) const { return kArraysOffset + 4 * array * array_pitch; }

    // A set of summaries is the groups', then each chunk's best, then each chunk's least hash.
    uint32_t groups_offset(bool of_raw) const {
        return summaries_offset + of_raw * summary_groups * (sizeof(GroupSummary) + 8 * kGroupChunks);
    }
    uint32_t bests_offset(bool of_raw) const {
        return groups_offset(of_raw) + summary_groups * sizeof(GroupSummary);
    }
    uint32_t hashes_offset() const { return bests_offset(false) + summary_groups * 4 * kGroupChunks; }
};

// A run of tokens.
struct Span {
    uint32_t first, count;

    uint32_t chunks() const { return (count + kChunk - 1) / kChunk; }
    uint32_t groups() const { return (count + kGroup - 1) / kGroup; }
    bool holds(uint32_t token) const { return token - first < count; }

    // A bit for each token of a chunk that is not padding (2.1).
    uint32_t lanes(uint32_t chunk) const {
        const uint32_t start = chunk * kChunk;
        return start >= count ? 0 : count - start >= kChunk ? ~0u : (1u << (count - start)) - 1;
    }
};

class RowTable {
public:
    void open(const Arguments& arguments) {
        max_rows_ = arguments.max_rows;
        words_.open(arguments.row_table, 0, 0, kRowTableHeader + max_rows_);
        const uint32_t first = words_[0] * arguments.shard_width;
        const uint32_t rest = first < arguments.vocab_size ? arguments.vocab_size - first : 0;
        shard = {first, rest < arguments.shard_width ? rest : arguments.shard_width};
        columns = arguments.stage == kWhole ? Span{0, arguments.vocab_size} : shard;
    }

    uint32_t entry(uint32_t row) { return row < max_rows_ ? words_[kRowTableHeader + row] : kNone; }

    Span shard;    // the tokens whose state this chip holds
    Span columns;  // the tokens whose logits it was given

private:
    Window<uint32_t, 64> words_;
    uint32_t max_rows_;
};

}  // namespace sampling
