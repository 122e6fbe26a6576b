#include "runtime/zero/interceptor.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

namespace shardrun::zero {
namespace {

/// Above autograd, and unused by PyTorch itself.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

/// A storage is paged if this is its deleter, and then its context is the page: no table, no lock.
void page_marker(void* /*page*/) {}

/// The pages that one operator holds.
class Pins {
 public:
  explicit Pins(const c10::FunctionSchema& schema) : schema_(schema) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    for (Page* page : pages_) page->unpin();
  }

  void add(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) add(element, argument);
    }
    if (!value.isTensor() || !value.toTensor().has_storage()) return;
    const c10::DataPtr& data = value.toTensor().storage().data_ptr();
    if (data.get_deleter() != &page_marker) return;
    auto* page = static_cast<Page*>(data.get_context());
    page->pin(use_of(argument), schema_.name().c_str());
    pages_.push_back(page);
  }

 private:
  static Page::Use use_of(const c10::Argument& argument) {
    const c10::AliasInfo* alias = argument.alias_info();
    if (alias == nullptr) return Page::Use::kRead;
    return alias->isWrite() ? Page::Use::kWrite : Page::Use::kView;
  }

  const c10::FunctionSchema& schema_;
  c10::SmallVector<Page*, 8> pages_;
};

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const std::size_t first = stack->size() - arguments.size();
  Pins pins(op.schema());
  for (std::size_t i = 0; i < arguments.size(); ++i) pins.add((*stack)[first + i], arguments[i]);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

}  // namespace

c10::DataPtr Page::data_ptr(void* data, c10::Device device) { return {data, this, &page_marker, device}; }

Interceptor::Interceptor() : guard_(kKey) {}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

}  // namespace shardrun::zero
