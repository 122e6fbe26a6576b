#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/small_matrices.h"

// Attention for one head of keys, in fp32 and within the cache. Scores exist for a block of queries at a
// time, and only for the keys that the block can see. The backward pass computes them again.
//
// The workspace has the position vectors in the order of key less query, so that the ones which a query
// needs are a window of a row; see Note [Scores by distance].
namespace shardrun::kernels::cpu {

/// See Note [One instruction set per object].
template <typename Isa>
class AttentionLoops : SmallMatrices<Isa> {
 public:
  static void forward(const Attention& pass, Range rows, std::int64_t key_head, float* workspace) {
    AttentionLoops(pass, key_head, workspace, false).run_forward(rows);
  }

  static void backward(const Attention& pass, Range rows, std::int64_t key_head, float* workspace) {
    AttentionLoops(pass, key_head, workspace, true).run_backward(rows);
  }

 private:
  using V = Vectors<Isa>;
  using Floats = typename V::Floats;
  using M = SmallMatrices<Isa>;
  using Matrix = typename M::Matrix;
  using M::clear, M::multiply, M::multiply_onto, M::plain, M::transpose, M::transposed;
  using Layout = AttentionLayout;
  static constexpr int kLanes = V::kLanes;

  /// Some of a head's tokens, in the pass's type.
  struct Stretch {
    void* data;
    std::int64_t offset;
    std::int64_t stride;
    std::int64_t count;
  };

  struct Row {
    std::int64_t index;
    std::int64_t start;
    std::int64_t queries;
    std::int64_t keys;
  };

  struct Block {
    Row row;
    std::int64_t head;
    std::int64_t first;
    std::int64_t queries;
    /// The keys that the block's queries can see lie in this range, which starts at a multiple of the vector
    /// length.
    std::int64_t first_key;
    std::int64_t keys;
  };

  AttentionLoops(const Attention& pass, std::int64_t key_head, float* workspace, bool backward)
      : pass_(pass),
        key_head_(key_head),
        width_(pass.width),
        workspace_(workspace),
        layout_(pass.keys, pass.width, pass.relative(), backward) {}

  void run_forward(Range rows) const {
    load_positions();
    for (std::int64_t index = rows.begin; index < rows.end; ++index) {
      const Row row = load_row(index);
      for_each_block(row, [&](const Block& block) {
        score(block);
        for (std::int64_t i = 0; i < block.queries; ++i) {
          prefetch_next_head(block, i);
          weigh(block, i);
        }
        multiply(plain(at(layout_.scores)), at(layout_.value).from(block.first_key), at(layout_.output),
                 {block.queries, block.keys, width_});
        store(at(layout_.output), queries_of(pass_.output, block));
      });
    }
  }

  void run_backward(Range rows) const {
    const Matrix of_key = at(layout_.of_key);
    // These two gradients reuse areas that the backward pass no longer needs.
    const Matrix of_value = at(layout_.value);
    const Matrix of_query = at(layout_.output);
    const Matrix of_output = at(layout_.output);
    const Matrix of_scores = at(layout_.of_scores);
    load_positions();
    if (pass_.relative()) {
      clear(at(layout_.of_position_query), 2 * pass_.keys);
      clear(at(layout_.of_position_key), 2 * pass_.keys);
    }
    for (std::int64_t index = rows.begin; index < rows.end; ++index) {
      const Row row = load_row(index);
      transpose(at(layout_.value), at(layout_.transposed_value), in_whole_vectors(row.keys), width_);
      clear(of_key, row.keys);
      clear(of_value, row.keys);
      for_each_block(row, [&](const Block& block) {
        const typename M::Shape onto_keys = {block.keys, block.queries, width_};
        score(block);
        load(queries_of(pass_.output, block), of_output);
        multiply(plain(of_output), at(layout_.transposed_value).from(0, block.first_key), of_scores,
                 {block.queries, width_, block.keys});
        for (std::int64_t i = 0; i < block.queries; ++i) {
          prefetch_next_head(block, i);
          weigh_backward(block, i);
        }
        multiply_onto(transposed(at(layout_.kept_weights)), of_output, of_value.from(block.first_key),
                      onto_keys);
        multiply_onto(transposed(of_scores), at(layout_.query), of_key.from(block.first_key), onto_keys);
        multiply(plain(of_scores), at(layout_.key).from(block.first_key), of_query,
                 {block.queries, block.keys, width_});
        if (has_position_keys()) position_keys_backward(block, of_query);
        if (has_position_queries()) position_queries_backward(block);
        store(of_query, queries_of(pass_.gradients.query, block));
      });
      store(of_key, keys_of(pass_.gradients.key, row));
      store(of_value, keys_of(pass_.gradients.value, row));
    }
    if (has_position_keys()) store(at(layout_.of_position_key), positions_of(pass_.gradients.position_key));
    if (has_position_queries()) {
      store(at(layout_.of_position_query), positions_of(pass_.gradients.position_query));
    }
  }

  // Moving tokens

  Matrix at(Layout::Area area) const { return {workspace_ + area.offset, area.stride}; }

  static std::int64_t smaller(std::int64_t a, std::int64_t b) { return a < b ? a : b; }
  static std::int64_t in_whole_vectors(std::int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

  static Stretch tokens_of(Heads heads, Row row, std::int64_t head, std::int64_t first, std::int64_t count) {
    return {
        heads.data,
        row.index * heads.row_stride + head * heads.head_stride + (row.start + first) * heads.token_stride,
        heads.token_stride, count};
  }
  static Stretch queries_of(Heads heads, const Block& block) {
    return tokens_of(heads, block.row, block.head, block.first, block.queries);
  }
  Stretch keys_of(Heads heads, Row row) const { return tokens_of(heads, row, key_head_, 0, row.keys); }
  Stretch positions_of(Heads heads) const {
    Stretch last_first = tokens_of(heads, {}, key_head_, 2 * pass_.keys - 2, 2 * pass_.keys - 1);
    last_first.stride = -last_first.stride;
    return last_first;
  }

  /// Pads the rows and the columns with zeros to whole vectors.
  [[gnu::flatten, gnu::noinline]] void load(Stretch from, Matrix to) const {
    const Range columns = {0, width_};
    with_type(pass_.type, [&]<typename T>(T) {
      for (std::int64_t i = 0; i < from.count; ++i) {
        const T* token = static_cast<const T*>(from.data) + from.offset + i * from.stride;
        V::for_each(columns, [&](std::int64_t c, int count) {
          V::store(V::load(token + c, count), to[i] + c, kLanes);
        });
      }
    });
    clear(to.from(from.count), in_whole_vectors(from.count) - from.count);
  }

  [[gnu::flatten, gnu::noinline]] void store(Matrix from, Stretch to) const {
    const Range columns = {0, width_};
    with_type(pass_.type, [&]<typename T>(T) {
      for (std::int64_t i = 0; i < to.count; ++i) {
        T* token = static_cast<T*>(to.data) + to.offset + i * to.stride;
        V::for_each(columns, [&](std::int64_t c, int count) {
          V::store(V::load(from[i] + c, kLanes), token + c, count);
        });
      }
    });
  }

  /// A head's tokens lie too far apart for the processor to fetch them ahead, so that is done a token at a
  /// time, while the head before is computed.
  [[gnu::always_inline]] void prefetch_next_head(const Block& block, std::int64_t i) const {
    if (key_head_ + 1 == pass_.key_heads || block.first + i >= block.row.keys) return;
    const std::int64_t size = pass_.type == Type::kFp32 ? 4 : 2;
    const auto prefetch = [&](const Heads& heads, std::int64_t head) __attribute__((always_inline)) {
      if (heads.data == nullptr) return;
      const char* token = static_cast<const char*>(heads.data) +
                          size * tokens_of(heads, block.row, head + 1, block.first + i, 1).offset;
      for (std::int64_t byte = 0; byte < size * width_; byte += 64) __builtin_prefetch(token + byte, 0, 2);
    };
    prefetch(pass_.output, block.head);
    const AttentionOperands* const both[] = {&pass_.operands, &pass_.gradients};
    for (const AttentionOperands* operands : both) {
      prefetch(operands->query, block.head);
      prefetch(operands->key, key_head_);
      prefetch(operands->value, key_head_);
    }
  }

  Row load_row(std::int64_t index) const {
    Row row = {index, 0, pass_.queries, pass_.keys};
    if (pass_.starts != nullptr) {
      row.start = pass_.starts[index];
      row.queries = row.keys = pass_.starts[index + 1] - row.start;
    }
    load(keys_of(pass_.operands.key, row), at(layout_.key));
    load(keys_of(pass_.operands.value, row), at(layout_.value));
    transpose(at(layout_.key), at(layout_.transposed_key), in_whole_vectors(row.keys), width_);
    return row;
  }

  // Scores and weights. Their column 0 is the block's first key.

  Range visible_keys(Row row, std::int64_t query) const {
    if (!pass_.causal) return {0, row.keys};
    const std::int64_t end = smaller(query + 1, row.keys);
    return {pass_.window > 0 && query >= pass_.window ? smaller(query + 1 - pass_.window, end) : 0, end};
  }

  template <typename Visit>
  void for_each_block(Row row, Visit visit) const {
    const std::int64_t group = pass_.heads / pass_.key_heads;
    for (std::int64_t head = key_head_ * group; head < (key_head_ + 1) * group; ++head) {
      for (std::int64_t first = 0; first < row.queries; first += Layout::kQueries) {
        const std::int64_t queries = smaller(Layout::kQueries, row.queries - first);
        const std::int64_t first_key = visible_keys(row, first).begin / kLanes * kLanes;
        visit(Block{row, head, first, queries, first_key,
                    visible_keys(row, first + queries - 1).end - first_key});
      }
    }
  }

  void score(const Block& block) const {
    load(queries_of(pass_.operands.query, block), at(layout_.query));
    multiply(plain(at(layout_.query)), at(layout_.transposed_key).from(0, block.first_key),
             at(layout_.scores), {block.queries, width_, block.keys});
    if (has_position_keys()) add_position_keys(block);
    if (has_position_queries()) add_position_queries(block);
  }

  /// Turns a query's scores into exponentials, and returns what they must be multiplied by to sum to 1. That
  /// is 0 if it sees no key.
  float exponentiate(const Block& block, std::int64_t i) const {
    float* const scores = at(layout_.scores)[i];
    const std::int64_t keys = block.keys;
    const float scale = pass_.scale;
    if (pass_.mask.data == nullptr) return exponentiate(block, i, scale);
    const Stretch place = tokens_of(pass_.mask, block.row, block.head, block.first + i, 1);
    const float* mask = static_cast<const float*>(place.data) + place.offset + block.first_key;
    V::for_each({0, keys}, [&](std::int64_t j, int count) {
      V::store(V::load(scores + j, kLanes) * scale + V::load(mask + j, count), scores + j, kLanes);
    });
    return exponentiate(block, i, 1);
  }

  float exponentiate(const Block& block, std::int64_t i, float scale) const {
    float* const scores = at(layout_.scores)[i];
    const std::int64_t keys = block.keys;
    const Range visible = visible_keys(block.row, block.first + i);
    const std::int64_t first_visible = visible.begin - block.first_key;
    const auto visible_count = static_cast<std::uint32_t>(visible.end - visible.begin);
    Floats largest = V::broadcast(kLowestLogit);
    for (std::int64_t j = 0; j < keys; j += kLanes) {
      // A key before the first wraps round to a large number.
      const Floats x = V::indices(j - first_visible) < visible_count ? V::load(scores + j, kLanes) * scale
                                                                     : V::broadcast(-__builtin_inff());
      largest = x > largest ? x : largest;
      V::store(x, scores + j, kLanes);
    }
    const float max = V::largest(largest);
    Floats sums{};
    for (std::int64_t j = 0; j < keys; j += kLanes) {
      const Floats x = V::exp(V::load(scores + j, kLanes) - max);
      sums += x;
      V::store(x, scores + j, kLanes);
    }
    const float sum = V::total(sums);
    return sum == 0 ? 0 : 1 / sum;
  }

  Dropout::Row dropout_of(const Block& block, std::int64_t i) const {
    return pass_.dropout.row((block.row.index * pass_.heads + block.head) * pass_.queries + block.first + i);
  }

  [[gnu::flatten]] void weigh(Block block, std::int64_t i) const {
    float* const weights = at(layout_.scores)[i];
    const bool drops = pass_.dropout.active();
    Dropout::Row mask = dropout_of(block, i);
    mask.scale *= exponentiate(block, i);
    for (std::int64_t j = 0; j < block.keys; j += kLanes) {
      const Floats x = V::load(weights + j, kLanes);
      V::store(drops ? mask.apply(x, V::indices(block.first_key + j)) : x * mask.scale, weights + j, kLanes);
    }
  }

  /// Fills in the weights that dropout kept, and turns their gradient into that of the unscaled scores.
  [[gnu::flatten]] void weigh_backward(Block block, std::int64_t i) const {
    const float* const exponentials = at(layout_.scores)[i];
    float* const kept = at(layout_.kept_weights)[i];
    float* const gradient = at(layout_.of_scores)[i];
    const bool drops = pass_.dropout.active();
    const float scale = pass_.scale;
    const float normalizer = exponentiate(block, i);
    Dropout::Row mask = dropout_of(block, i);
    mask.scale *= normalizer;
    Floats sums{};
    for (std::int64_t j = 0; j < block.keys; j += kLanes) {
      const Floats x = V::load(exponentials + j, kLanes);
      const Floats weight = drops ? mask.apply(x, V::indices(block.first_key + j)) : x * mask.scale;
      const Floats term = weight * V::load(gradient + j, kLanes);
      sums += term;
      V::store(weight, kept + j, kLanes);
      V::store(term, gradient + j, kLanes);
    }
    const float shared = V::total(sums) * normalizer;
    for (std::int64_t j = 0; j < block.keys; j += kLanes) {
      const Floats x = V::load(gradient + j, kLanes) - V::load(exponentials + j, kLanes) * shared;
      V::store(x * scale, gradient + j, kLanes);
    }
  }

  // Relative positions. Their attention is never causal, so a block's first key is 0.

  bool has_position_keys() const { return pass_.operands.position_key.data != nullptr; }
  bool has_position_queries() const { return pass_.operands.position_query.data != nullptr; }

  void load_positions() const {
    if (has_position_queries()) load(positions_of(pass_.operands.position_query), at(layout_.position_query));
    if (!has_position_keys()) return;
    load(positions_of(pass_.operands.position_key), at(layout_.position_key));
    transpose(at(layout_.position_key), at(layout_.transposed_position_key), 2 * pass_.keys - 1, width_);
  }

  /// The position of the block's last query and key 0. Query i and key j are j + lag(i) after it.
  std::int64_t first_position(const Block& block) const { return pass_.keys - block.first - block.queries; }
  static std::int64_t lag(const Block& block, std::int64_t i) { return block.queries - 1 - i; }

  void add_position_keys(Block block) const {
    const Matrix scores = at(layout_.scores);
    const Matrix terms = at(layout_.by_query);
    multiply(plain(at(layout_.query)), at(layout_.transposed_position_key).from(0, first_position(block)),
             terms, {block.queries, width_, block.keys + lag(block, 0)});
    for (std::int64_t i = 0; i < block.queries; ++i) {
      for (std::int64_t j = 0; j < block.keys; j += kLanes) {
        V::store(V::load(scores[i] + j, kLanes) + V::load(terms[i] + j + lag(block, i), kLanes),
                 scores[i] + j, kLanes);
      }
    }
  }

  void position_keys_backward(Block block, Matrix of_query) const {
    const Matrix of_terms = at(layout_.by_query);
    const std::int64_t positions = block.keys + lag(block, 0);
    clear(of_terms, block.queries);
    for (std::int64_t i = 0; i < block.queries; ++i) {
      std::memcpy(of_terms[i] + lag(block, i), at(layout_.of_scores)[i], block.keys * sizeof(float));
    }
    multiply_onto(plain(of_terms), at(layout_.position_key).from(first_position(block)), of_query,
                  {block.queries, positions, width_});
    multiply_onto(transposed(of_terms), at(layout_.query),
                  at(layout_.of_position_key).from(first_position(block)),
                  {positions, block.queries, width_});
  }

  /// Calls visit(score, term) for a panel's keys. `terms` has a row for each position and a column for each
  /// key.
  template <typename Visit>
  static void for_each_pair(const Block& block, std::int64_t keys, Matrix scores, Matrix terms, Visit visit) {
    for (std::int64_t i = 0; i < block.queries; ++i) {
      float* const diagonal = terms[lag(block, i)];
      for (std::int64_t j = 0; j < keys; ++j) visit(scores[i][j], diagonal[j * (terms.stride + 1)]);
    }
  }

  void add_position_queries(Block block) const {
    const Matrix terms = at(layout_.by_key);
    for (std::int64_t first = 0; first < block.keys; first += Layout::kPanel) {
      const std::int64_t keys = smaller(Layout::kPanel, block.keys - first);
      multiply(plain(at(layout_.position_query).from(first_position(block) + first)),
               at(layout_.transposed_key).from(0, first), terms, {keys + lag(block, 0), width_, keys});
      for_each_pair(block, keys, at(layout_.scores).from(0, first), terms,
                    [](float& sum, float term) { sum += term; });
    }
  }

  void position_queries_backward(Block block) const {
    const Matrix of_terms = at(layout_.by_key);
    for (std::int64_t first = 0; first < block.keys; first += Layout::kPanel) {
      const std::int64_t keys = smaller(Layout::kPanel, block.keys - first);
      const std::int64_t positions = keys + lag(block, 0);
      const std::int64_t position = first_position(block) + first;
      clear(of_terms, positions);
      for_each_pair(block, keys, at(layout_.of_scores).from(0, first), of_terms,
                    [](float of_score, float& of_term) { of_term = of_score; });
      multiply_onto(transposed(of_terms), at(layout_.position_query).from(position),
                    at(layout_.of_key).from(first), {keys, positions, width_});
      multiply_onto(plain(of_terms), at(layout_.key).from(first),
                    at(layout_.of_position_query).from(position), {positions, keys, width_});
    }
  }

  const Attention& pass_;
  const std::int64_t key_head_;
  const std::int64_t width_;
  float* const workspace_;
  const Layout layout_;
};

}  // namespace shardrun::kernels::cpu
