#include <cstdint>
#include <initializer_list>

#include "kernels/cuda/module.h"
#include "tests/kernels/on_host/simulation.h"

extern "C" const shardrun::kernels::cuda::Module* shardrun_unwrapped_cuda_module();

// Tells the simulated device which arrays each pass reads and writes. A write covers a read of the same
// array.
namespace shardrun::kernels::cuda {
namespace {

struct Report {
  Stream stream;
  const char* pass;

  template <typename T>
  void reads(const T* data, std::int64_t numel) const {
    tell(data, numel * sizeof(T), false);
  }
  template <typename T>
  void writes(T* data, std::int64_t numel) const {
    tell(data, numel * sizeof(T), true);
  }
  void reads(const void* data, std::int64_t numel, Type type) const { tell(data, bytes(numel, type), false); }
  void writes(void* data, std::int64_t numel, Type type) const { tell(data, bytes(numel, type), true); }

  void reads_matrix(const void* data, const Tokens& tokens) const {
    reads(data, tokens.rows * tokens.width, tokens.type);
  }
  void writes_matrix(void* data, const Tokens& tokens) const {
    writes(data, tokens.rows * tokens.width, tokens.type);
  }
  void reads_row(const void* data, const Tokens& tokens) const { reads(data, tokens.width, tokens.type); }
  void writes_bands(float* bands, const Tokens& tokens) const {
    writes(bands, tokens.bands() * tokens.width);
  }

 private:
  static std::size_t bytes(std::int64_t numel, Type type) { return numel * (type == Type::kFp32 ? 4 : 2); }

  void tell(const void* data, std::size_t size, bool write) const {
    if (data != nullptr && size > 0) shardrun_simulated_access(stream, data, size, write, pass);
  }
};

void of_convert(Stream stream, const Convert& pass) {
  const Report report{stream, "the convert kernel"};
  report.reads(pass.from, pass.numel, pass.from_type);
  report.writes(pass.to, pass.numel, pass.to_type);
}

void of_accumulate(Stream stream, const Accumulate& pass, double* squares, double* scratch) {
  const Report report{stream, "the accumulate kernel"};
  for (int part = 0; part < pass.part_count; ++part)
    report.reads(pass.parts[part], pass.numel, pass.part_type);
  if (pass.changes_sum()) {
    report.writes(pass.sum, pass.numel);
  } else {
    report.reads(pass.sum, pass.numel);
  }
  report.writes(squares, 1);
  if (squares != nullptr) report.writes(scratch, kMaxBlocks);
}

void of_update(Stream stream, const Update& pass) {
  const Report report{stream, "the update kernel"};
  report.reads(pass.gradient, pass.numel);
  report.writes(pass.master, pass.numel);
  for (int moment = 0; moment < pass.rule.moment_count; ++moment)
    report.writes(pass.moments[moment], pass.numel);
  report.writes(pass.compute, pass.numel, pass.compute_type);
}

void of_lamb_norms(Stream stream, const Update& pass, double* sums, double* scratch) {
  const Report report{stream, "the kernel of Lamb's norms"};
  report.reads(pass.gradient, pass.numel);
  report.reads(pass.master, pass.numel);
  for (int moment = 0; moment < pass.rule.moment_count; ++moment)
    report.reads(pass.moments[moment], pass.numel);
  report.writes(sums, 2);
  report.writes(scratch, 2 * kMaxBlocks);
}

void of_quantised_update(Stream stream, const Update& pass, const QuantisedMoments& moments) {
  const Report report{stream, "the kernel of 8-bit AdamW"};
  report.reads(pass.gradient, pass.numel);
  report.writes(pass.master, pass.numel);
  report.writes(moments.blocks, QuantisedBlock::count(pass.numel));
  report.writes(pass.compute, pass.numel, pass.compute_type);
}

void of_muon_direction(Stream stream, const Update& pass, Bf16* direction) {
  const Report report{stream, "the kernel of Muon's direction"};
  report.reads(pass.gradient, pass.numel);
  report.writes(pass.moments[0], pass.numel);
  report.writes(direction, pass.numel);
}

void of_muon_update(Stream stream, const Update& pass, const Bf16* orthogonalised) {
  const Report report{stream, "the kernel of Muon's update"};
  report.reads(orthogonalised, pass.numel);
  report.writes(pass.master, pass.numel);
  report.writes(pass.compute, pass.numel, pass.compute_type);
}

std::int64_t extent_of_logits(const CrossEntropy& pass) {
  return pass.rows == 0 ? 0 : (pass.rows - 1) * pass.row_stride + pass.classes;
}

void of_loss(Stream stream, const CrossEntropy& pass, float* loss, double* scratch) {
  const Report report{stream, "the cross-entropy kernel"};
  report.reads(pass.logits, extent_of_logits(pass), pass.type);
  report.reads(pass.labels, pass.rows);
  report.writes(pass.normalizers, pass.rows);
  report.writes(loss, 1);
  report.writes(scratch, pass.rows);
}

void of_loss_backward(Stream stream, const CrossEntropy& pass, const float* upstream) {
  const Report report{stream, "the cross-entropy's backward kernel"};
  report.reads(pass.labels, pass.rows);
  report.reads(pass.normalizers, pass.rows);
  report.reads(upstream, 1);
  report.writes(pass.logits, extent_of_logits(pass), pass.type);
}

void of_norm(Stream stream, const NormForward& pass) {
  const Report report{stream, "the norm kernel"};
  for (const void* matrix : {pass.input, pass.residual}) report.reads_matrix(matrix, pass.tokens);
  for (const void* row : {pass.bias, pass.weight, pass.shift}) report.reads_row(row, pass.tokens);
  report.writes_matrix(pass.sum, pass.tokens);
  if (pass.weight == nullptr) return;
  report.writes_matrix(pass.output, pass.tokens);
  report.writes(pass.moments, pass.tokens.rows);
}

void of_norm_backward(Stream stream, const NormBackward& pass, Drift* scratch) {
  const Report report{stream, "the norm's backward kernel"};
  report.reads_matrix(pass.gradient, pass.tokens);
  if (pass.weight != nullptr) {
    report.reads_row(pass.weight, pass.tokens);
    report.reads_matrix(pass.sum, pass.tokens);
    report.reads(pass.moments, pass.tokens.rows);
    report.writes_matrix(pass.of_sum, pass.tokens);
    report.writes(scratch, pass.tokens.rows);
  }
  if (pass.dropout.active()) report.writes_matrix(pass.of_input, pass.tokens);
  for (float* bands : {pass.weight_bands, pass.shift_bands, pass.bias_bands})
    report.writes_bands(bands, pass.tokens);
}

void read_operands(const Report& report, const Activation& pass) {
  for (const void* matrix : {pass.input, pass.factor}) report.reads_matrix(matrix, pass.tokens);
  report.reads_row(pass.bias, pass.tokens);
}

void of_activation(Stream stream, const Activation& pass, void* output) {
  const Report report{stream, "the activation kernel"};
  read_operands(report, pass);
  report.writes_matrix(output, pass.tokens);
}

void of_activation_backward(Stream stream, const Activation& pass, const ActivationGradients& gradients) {
  const Report report{stream, "the activation's backward kernel"};
  read_operands(report, pass);
  report.reads_matrix(gradients.of_output, pass.tokens);
  report.writes_matrix(gradients.of_input, pass.tokens);
  if (pass.factor != nullptr) report.writes_matrix(gradients.of_factor, pass.tokens);
  report.writes_bands(gradients.bias_bands, pass.tokens);
}

void of_rotate(Stream stream, const Rotate& pass) {
  const Report report{stream, "the rotate kernel"};
  report.reads_matrix(pass.input, pass.tokens);
  for (const void* angles : {pass.cosines, pass.sines}) {
    report.reads(angles, pass.tokens.rows * pass.pairs, pass.tokens.type);
  }
  report.writes_matrix(pass.output, pass.tokens);
}

void of_add_bands(Stream stream, const AddBands& pass) {
  const Report report{stream, "the kernel that adds bands"};
  report.reads(pass.bands, pass.tokens.bands() * pass.tokens.width);
  report.writes(pass.total, pass.tokens.width, pass.tokens.type);
}

template <auto kPass, auto kReport, typename... Arguments>
Status report_and_run(Queue queue, Arguments... arguments) {
  if (shardrun_simulated_access != nullptr) kReport(queue.stream, arguments...);
  return (shardrun_unwrapped_cuda_module()->*kPass)(queue, arguments...);
}

Module wrap(Module module) {
  module.convert = report_and_run<&Module::convert, of_convert>;
  module.accumulate = report_and_run<&Module::accumulate, of_accumulate>;
  module.update = report_and_run<&Module::update, of_update>;
  module.add_lamb_norms = report_and_run<&Module::add_lamb_norms, of_lamb_norms>;
  module.update_quantised = report_and_run<&Module::update_quantised, of_quantised_update>;
  module.muon_direction = report_and_run<&Module::muon_direction, of_muon_direction>;
  module.muon_update = report_and_run<&Module::muon_update, of_muon_update>;
  module.cross_entropy_forward = report_and_run<&Module::cross_entropy_forward, of_loss>;
  module.cross_entropy_backward = report_and_run<&Module::cross_entropy_backward, of_loss_backward>;
  module.norm_forward = report_and_run<&Module::norm_forward, of_norm>;
  module.norm_backward = report_and_run<&Module::norm_backward, of_norm_backward>;
  module.activation_forward = report_and_run<&Module::activation_forward, of_activation>;
  module.activation_backward = report_and_run<&Module::activation_backward, of_activation_backward>;
  module.rotate = report_and_run<&Module::rotate, of_rotate>;
  module.add_bands = report_and_run<&Module::add_bands, of_add_bands>;
  return module;
}

}  // namespace
}  // namespace shardrun::kernels::cuda

const shardrun::kernels::cuda::Module* shardrun_cuda_module() {
  static const auto module = shardrun::kernels::cuda::wrap(*shardrun_unwrapped_cuda_module());
  return &module;
}
