// A tile of the result stays in registers, while it takes numbers from the left factor and vectors
// from a panel of the right one. The panel stays in the nearest cache, while tiles pass down it.
#include "product.h"

#include <limits>

namespace rw {
namespace {

constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8;
constexpr Index PANEL = TILE_VECTORS * LANES;  // columns
constexpr Index DEPTH = 128;                   // terms that are summed at a time
constexpr Index BLOCK = 22 * TILE_ROWS;        // the most rows that pass down a panel at a time

struct Tile {
  const float* left[TILE_ROWS];
  const Index* terms;
  Index depth;
  const float* panel;
  Index panel_step;
  const float* addend;
  Index addend_step;
  float* result;
  Index result_step, width;
  float least;  // 0 applies ReLU
};

template <int ROWS, int VECTORS>
void compute(const Tile& tile) {
  Vector sums[ROWS][VECTORS] = {};
  const float* panel = tile.panel;
  for (Index k = 0; k < tile.depth; ++k, panel += tile.panel_step) {
    Vector right[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) right[v] = load(panel + v * LANES);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      const float left = tile.left[row][tile.terms[k]];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) sums[row][v] += left * right[v];
    }
  }
  const auto [addend, addend_step] = std::pair{tile.addend, tile.addend_step};
  const auto [result, result_step] = std::pair{tile.result, tile.result_step};
  const Vector least = filled(tile.least);
  const Index last = tile.width - (VECTORS - 1) * LANES;
#pragma GCC unroll 6
  for (int row = 0; row < ROWS; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      const Index lanes = v < VECTORS - 1 ? LANES : last;
      const Vector sum = sums[row][v] + load(addend + row * addend_step + v * LANES, lanes);
      store(result + row * result_step + v * LANES, at_least(sum, least), lanes);
    }
}

template <int... SHAPE>
void compute(const Tile& tile, Index rows, std::integer_sequence<int, SHAPE...>) {
  static constexpr void (*shapes[])(const Tile&) = {
      compute<SHAPE / TILE_VECTORS + 1, SHAPE % TILE_VECTORS + 1>...};
  shapes[(rows - 1) * TILE_VECTORS + (tile.width - 1) / LANES](tile);
}

// Copies `depth` rows and `width` columns from (top, left) into a panel, up to a whole vector.
void pack(const Matrix& from, Index top, Index depth, Index left, Index width, float* panel) {
  const Index down = from.rows.step, across = from.columns.step;
  const float* corner = from.data + top * down + left * across;
  if (across == 1) {
    for (Index k = 0; k < depth; ++k)
      each_vector(width, [&](Index j, Index lanes) {
        __builtin_prefetch(corner + k * down + j + PANEL, 0, 2);  // for the next panel
        store(panel + k * PANEL + j, load(corner + k * down + j, lanes));
      });
    return;
  }
  for (Index j = 0; j < width; j += LANES)
    each_vector(depth, [&](Index k, Index lanes) {
      Vector square[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i)
        square[i] = j + i < width ? load(corner + (j + i) * across + k, lanes) : Vector{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i)
        if (i < lanes) store(panel + (k + i) * PANEL + j, square[i]);
    });
}

void activate(const Result& result, Index start, Index count) {
  float* data = result.data + start;
  if (result.activated)
    through_slope(result.activation, result.activated + start, data, data, count);
  else if (result.activation == RELU)
    each_vector(count, [&](Index i, Index n) { store(data + i, at_least(load(data + i, n), Vector{}), n); });
  else
    each_vector(count, [&](Index i, Index n) { store(data + i, tanh(load(data + i, n)), n); });
}

// Adds DEPTH terms, from the k-th on, to rows [top, bottom) of the panel that starts at this column.
void multiply_block(const Matrix& left, const Matrix& right, const Result& result, Index top,
                    Index bottom, Index column, Index k) {
  static constexpr float ZEROS[PANEL] = {};
  alignas(64) float panel[DEPTH * PANEL];
  Index terms[DEPTH];
  const Index columns = right.columns.count, depth = left.columns.count;
  const bool is_last = k + DEPTH >= depth, is_relu = result.activation == RELU && !result.activated;
  Tile tile;
  tile.width = std::min(PANEL, columns - column), tile.result_step = columns;
  tile.least = is_relu && is_last ? 0 : -std::numeric_limits<float>::infinity();
  tile.depth = std::min(DEPTH, depth - k), tile.panel = panel, tile.panel_step = PANEL;
  // Rows that lie far apart compete for the same lines of the cache, so they are copied too.
  const bool is_readable = right.columns.step == 1 && tile.width % LANES == 0 &&
                           (right.rows.step <= 2 * PANEL || bottom - top <= 2 * TILE_ROWS);
  if (right.is_packed)
    tile.panel = right.data + column * depth + k * PANEL;
  else if (is_readable)
    tile.panel = right.data + k * right.rows.step + column, tile.panel_step = right.rows.step;
  else
    pack(right, k, tile.depth, column, tile.width, panel);
  tile.terms = left.columns.table ? left.columns.table + k : terms;
  if (!left.columns.table)
    for (Index i = 0; i < tile.depth; ++i) terms[i] = (k + i) * left.columns.step;

  for (Index row = top, rows; row < bottom; row += rows) {
    rows = bottom - row == TILE_ROWS + 2 ? 4 : std::min<Index>(TILE_ROWS, bottom - row);
    for (Index i = 0; i < rows; ++i) tile.left[i] = left.data + left.rows[row + i];
    tile.result = result.data + row * columns + column;
    tile.addend_step = k ? columns : result.addend_step;
    tile.addend = k               ? tile.result
                  : result.addend ? result.addend + row * result.addend_step + column
                                  : ZEROS;
    compute(tile, rows, std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>{});
  }
  if (!is_last || result.activation == IDENTITY || is_relu) return;
  if (tile.width == columns) return activate(result, top * columns, (bottom - top) * columns);
  for (Index row = top; row < bottom; ++row) activate(result, row * columns + column, tile.width);
}

// With few columns most lanes of a tile would be idle, so these lanes share each sum instead.
void multiply_narrow(const Matrix& left, const Matrix& right, const Result& result) {
  const Index rows = left.rows.count, depth = left.columns.count, columns = right.columns.count;
  Floats factors(columns * depth);
  for (Index j = 0; j < columns; ++j)
    for (Index k = 0; k < depth; ++k)
      factors[j * depth + k] = right.data[k * right.rows.step + j * right.columns.step];

  parallel(rows, 8 * rows * depth * columns, [&](Index top, Index bottom) {
    for (Index row = top; row < bottom; row += LANES) {
      const float* lefts[LANES];
      for (int i = 0; i < LANES; ++i) lefts[i] = left.data + left.rows[std::min(row + i, bottom - 1)];
      for (Index j = 0; j < columns; ++j) {
        Vector square[LANES] = {};
        each_vector(depth, [&](Index k, Index lanes) {
          const Vector factor = load(factors + j * depth + k, lanes);
#pragma GCC unroll 16
          for (int i = 0; i < LANES; ++i) square[i] += load(lefts[i] + k, lanes) * factor;
        });
        const Vector totals = sums(square);
        for (Index i = row; i < std::min(row + LANES, bottom); ++i) {
          const float addend = result.addend ? result.addend[i * result.addend_step + j] : 0.0f;
          result.data[i * columns + j] = totals[i - row] + addend;
        }
      }
    }
  });
  if (result.activation != IDENTITY) activate(result, 0, rows * columns);
}

}  // namespace

void multiply(const Matrix& left, const Matrix& right, const Result& result) {
  const Index rows = left.rows.count, depth = left.columns.count, columns = right.columns.count;
  const bool has_whole_rows = left.columns.step == 1 && !left.columns.table;
  if (columns <= LANES / 4 && depth >= LANES && has_whole_rows && !right.is_packed)
    return multiply_narrow(left, right, result);

  const Index panels = ceil_div(columns, PANEL), blocks = ceil_div(rows, BLOCK);
  const Index height = ceil_div(rows, blocks);
  // Few rows take as long as a whole tile, since they wait for the right factor to arrive.
  const Index work = std::max<Index>(rows, TILE_ROWS) * (depth + 16) * columns;
  parallel(blocks * panels, work, [&](Index begin, Index end) {
    // Panels take turns, so that a right factor too large for the caches is read as it is laid out.
    const Index together = right.columns.step == 1 && !right.is_packed ? panels : 1;
    for (Index first = begin, last; first < end; first = last) {
      const Index top = first / panels * height, bottom = std::min(top + height, rows);
      last = std::min(end, (first / together + 1) * together);
      for (Index k = 0; k < depth; k += DEPTH)
        for (Index part = first; part < last; ++part)
          multiply_block(left, right, result, top, bottom, part % panels * PANEL, k);
    }
  });
}

Packed::Packed(const Matrix& matrix)
    : panels_(matrix.rows.count * ceil_div(matrix.columns.count, PANEL) * PANEL),
      matrix_{panels_, matrix.rows, matrix.columns, true} {
  const Index depth = matrix.rows.count, columns = matrix.columns.count;
  parallel(ceil_div(columns, PANEL), 16 * depth * columns, [&](Index begin, Index end) {
    for (Index j = begin * PANEL; j < end * PANEL; j += PANEL)
      pack(matrix, 0, depth, j, std::min(PANEL, columns - j), panels_ + j * depth);
  });
}

void add_rows(const float* rows, Index count, Index width, float* result) {
  for (Index top = 0; top < count; top += DEPTH)
    each_vector(width, [&](Index j, Index lanes) {
      Vector sum{}, other{};  // in turn, so that neither waits for its last addition
      for (Index i = top; i < std::min(top + DEPTH, count); ++i)
        sum = std::exchange(other, sum + load(rows + i * width + j, lanes));
      store(result + j, load(result + j, lanes) + (sum + other), lanes);
    });
}

void through_slope(Activation activation, const float* activated, const float* after,
                   float* before, Index count) {
  each_vector(count, [&](Index i, Index lanes) {
    const Vector y = load(activated + i, lanes), gradient = load(after + i, lanes);
    const Vector if_relu = y > 0.0f ? gradient : Vector{};
    store(before + i, activation == RELU ? if_relu : gradient * (1.0f - y * y), lanes);
  });
}

}  // namespace rw
