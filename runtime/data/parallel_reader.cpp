#include "runtime/data/parallel_reader.h"

#include <deque>
#include <exception>
#include <future>
#include <vector>

namespace shardrun::data {
namespace {

/// Some milliseconds of tokenising, beside which starting a thread costs little.
constexpr std::size_t kChunkBytes = 1 << 20;

struct Chunk {
  std::vector<Record> records;
  Rows rows;
  /// The error that stopped the chunk. It is thrown after its rows are collected.
  std::exception_ptr failure;
};

std::size_t bytes_of(const Record& record) {
  std::size_t bytes = sizeof record;
  for (const Cell& cell : record.cells)
    bytes += sizeof cell + cell.text.size() + cell.json.size() + cell.numbers.size() * sizeof(double);
  for (const std::string& column : record.columns) bytes += sizeof(std::string) + column.size();
  return bytes;
}

/// Reads the chunk's records. Returns false if no more follow.
bool fill(const ReadSteps& steps, Chunk& chunk) {
  try {
    for (std::size_t bytes = 0; bytes < kChunkBytes; bytes += bytes_of(chunk.records.back())) {
      Record record;
      if (!steps.next(record)) return false;
      chunk.records.push_back(std::move(record));
    }
    return true;
  } catch (...) {
    chunk.failure = std::current_exception();
    return false;
  }
}

Chunk convert(const ReadSteps& steps, std::int64_t thread, Chunk chunk) {
  try {
    for (const Record& record : chunk.records) steps.convert(record, thread, chunk.rows);
  } catch (...) {
    chunk.failure = std::current_exception();
  }
  return chunk;
}

void collect(const ReadSteps& steps, const Chunk& chunk) {
  steps.collect(std::span(chunk.records).first(chunk.rows.facts.size()), chunk.rows);
  if (chunk.failure) std::rethrow_exception(chunk.failure);
}

}  // namespace

void read_in_parallel(std::int64_t threads, const ReadSteps& steps) {
  std::deque<std::future<Chunk>> running;
  bool more = true;
  for (std::int64_t count = 0; more; ++count) {
    Chunk chunk;
    more = fill(steps, chunk);
    Chunk done;
    if (count >= threads) {
      done = running.front().get();
      running.pop_front();
    }
    running.push_back(std::async(convert, std::cref(steps), count % threads, std::move(chunk)));
    collect(steps, done);
  }
  for (std::future<Chunk>& chunk : running) collect(steps, chunk.get());
}

}  // namespace shardrun::data
