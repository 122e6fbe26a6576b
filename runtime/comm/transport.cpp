#include "runtime/comm/transport.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include <ATen/ops/from_blob.h>

namespace shardrun::comm {
namespace {

class SoloTransport final : public Transport {
 public:
  void all_gather(const Call& /*call*/, const at::Tensor& shard, const at::Tensor& full) override {
    copy_flat(shard, full);
  }

  void reduce_scatter(const Call& /*call*/, const Summation& sum) override {
    const std::int64_t given = sum.full.numel();
    const std::int64_t rest = sum.shard.numel() - given;
    if (given > 0) ops::accumulate({sum.full}, slice(sum.shard, 0, given), sum.onto, sum.squares);
    if (rest > 0) ops::accumulate({}, slice(sum.shard, given, rest), sum.onto, sum.squares);
  }

  void all_to_all(const Call& /*call*/, const Exchange& exchange) override {
    copy_flat(exchange.from, exchange.to);
  }
};

class LinkTransport final : public Transport {
 public:
  explicit LinkTransport(std::unique_ptr<Link> link) : link_(std::move(link)) {}

  void all_gather(const Call& call, const at::Tensor& shard, const at::Tensor& full) override {
    const bool in_place = shard.data_ptr() == slice(full, link_->rank() * call.numel, call.numel).data_ptr();
    for_each_chunk(call, Pattern::kShare, [&](std::int64_t begin, std::int64_t numel) {
      const at::Tensor outbox = view(link_->outbox(0), numel, call);
      copy_flat(slice(shard, begin, numel), outbox);
      link_->exchange(call, Pattern::kShare, outbox.nbytes());
      for (int peer = 0; peer < link_->world_size(); ++peer) {
        if (in_place && peer == link_->rank()) continue;
        copy_flat(view(link_->inbox(peer, Pattern::kShare), numel, call),
                  slice(full, peer * call.numel + begin, numel));
      }
    });
  }

  void reduce_scatter(const Call& call, const Summation& sum) override {
    const int rank = link_->rank();
    std::vector<at::Tensor> parts(link_->world_size());
    for_each_chunk(call, Pattern::kScatter, [&](std::int64_t begin, std::int64_t numel) {
      const std::size_t bytes = numel * c10::elementSize(call.dtype);
      // This rank's own part is read where it lies, unless it needs padding.
      parts[rank] = slice(sum.full, rank * call.numel + begin, numel);
      const bool whole = parts[rank].numel() == numel;
      for (int peer = 0; peer < link_->world_size(); ++peer) {
        if (peer == rank && whole) continue;
        post(slice(sum.full, peer * call.numel + begin, numel), link_->outbox(peer), bytes);
      }
      link_->exchange(call, Pattern::kScatter, bytes);
      for (int peer = 0; peer < link_->world_size(); ++peer) {
        if (peer != rank || !whole) parts[peer] = view(link_->inbox(peer, Pattern::kScatter), numel, call);
      }
      if (numel > 0) ops::accumulate(parts, slice(sum.shard, begin, numel), sum.onto, sum.squares);
    });
  }

  void all_to_all(const Call& call, const Exchange& exchange) override {
    const std::vector<at::Tensor> outgoing = messages(exchange.from, exchange.sends);
    const std::vector<at::Tensor> incoming = messages(exchange.to, exchange.receives);
    for_each_chunk(call, Pattern::kScatter, [&](std::int64_t begin, std::int64_t numel) {
      for (int peer = 0; peer < link_->world_size(); ++peer) {
        const at::Tensor part = slice(outgoing[peer], begin, numel);
        post(part, link_->outbox(peer), part.nbytes());
      }
      link_->exchange(call, Pattern::kScatter, numel * c10::elementSize(call.dtype));
      for (int peer = 0; peer < link_->world_size(); ++peer) {
        const at::Tensor part = slice(incoming[peer], begin, numel);
        copy_flat(view(link_->inbox(peer, Pattern::kScatter), part.numel(), call), part);
      }
    });
  }

  void abort() override { link_->abort(); }

 private:
  static at::Tensor view(std::byte* box, std::int64_t numel, const Call& call) {
    return at::from_blob(box, {numel}, at::TensorOptions(call.dtype));
  }

  static std::vector<at::Tensor> messages(const at::Tensor& all, const std::vector<std::int64_t>& lengths) {
    std::vector<at::Tensor> result(lengths.size());
    std::int64_t begin = 0;
    for (std::size_t i = 0; i < lengths.size(); begin += lengths[i++])
      result[i] = slice(all, begin, lengths[i]);
    return result;
  }

  /// Fills `bytes` of the box: with the part, and then with zeros.
  static void post(const at::Tensor& part, std::byte* box, std::size_t bytes) {
    if (part.numel() > 0) std::memcpy(box, part.const_data_ptr(), part.nbytes());
    std::memset(box + part.nbytes(), 0, bytes - part.nbytes());
  }

  /// An empty shard is one chunk too, so that the ranks' calls are still compared.
  template <typename Visit>
  void for_each_chunk(const Call& call, Pattern pattern, const Visit& visit) const {
    const std::int64_t most =
        link_->capacity(pattern) / static_cast<std::int64_t>(c10::elementSize(call.dtype));
    for (std::int64_t begin = 0; begin == 0 || begin < call.numel; begin += most) {
      visit(begin, std::min(most, call.numel - begin));
    }
  }

  std::unique_ptr<Link> link_;
};

}  // namespace

std::unique_ptr<Transport> solo_transport() { return std::make_unique<SoloTransport>(); }

std::unique_ptr<Transport> link_transport(std::unique_ptr<Link> link) {
  return std::make_unique<LinkTransport>(std::move(link));
}

at::Tensor slice(const at::Tensor& flat, std::int64_t begin, std::int64_t numel) {
  begin = std::min(begin, flat.numel());
  auto part = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(flat.storage()),
                                                       flat.key_set(), flat.dtype());
  part.unsafeGetTensorImpl()->set_sizes_contiguous({std::min(numel, flat.numel() - begin)});
  part.unsafeGetTensorImpl()->set_storage_offset(flat.storage_offset() + begin);
  return part;
}

void copy_flat(const at::Tensor& from, const at::Tensor& to) {
  if (to.numel() == 0) return;
  if (from.scalar_type() != to.scalar_type()) return ops::convert(from, to);
  if (from.const_data_ptr() == to.const_data_ptr()) return;
  if (to.is_cpu()) {
    std::memcpy(to.data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    const PlainDispatch plain;
    to.copy_(from);
  }
}

}  // namespace shardrun::comm
