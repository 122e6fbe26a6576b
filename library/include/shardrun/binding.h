#pragma once

#include "shardrun/engine.h"

namespace shardrun {
namespace zero {
class Engine;
}

struct UpdateOptions {
  /// Takes the place of the engine's optimizer; see StepOptions in runtime/zero/engine.h.
  std::function<double()> update;
  std::vector<at::Tensor> keep_gradients;
};

/// The parameters and counters of another trainer's checkpoint. The binding loads any buffers itself.
struct ForeignCheckpoint {
  struct Parameter {
    std::string name;
    /// A complex one has a last dimension of 2.
    std::vector<std::int64_t> shape;
    /// "master", and then the optimizer's.
    std::vector<std::string> slots;
    std::int64_t updates = 0;
  };

  std::vector<Parameter> parameters;
  /// Fills a flat fp32 tensor with a slot's elements from `begin` on.
  std::function<void(const std::string& name, const std::string& slot, std::int64_t begin, at::Tensor out)>
      read;
  std::int64_t applied_steps = 0;
  std::int64_t skipped_steps = 0;
  /// How many times the schedule has moved.
  std::int64_t schedule_steps = 0;
  /// The state of a dynamic loss scale, as in runtime/optim/loss_scaler.h. The credit is 0 if there is none.
  double loss_scale = 1;
  int credit = 0;
  std::int64_t clean_steps = 0;
};

namespace checkpoint {
class Reader;
}

/// The weights and buffers of a checkpoint, for a process that has no engine and no other ranks.
class SavedWeights {
 public:
  /// Takes a checkpoint, or a folder's newest good one, and verifies its checksums.
  explicit SavedWeights(const std::filesystem::path& path);

  std::vector<std::pair<std::string, std::vector<std::int64_t>>> shapes() const;
  Attachments attachments() const;
  /// Fills a contiguous tensor on the CPU, of any type.
  void read(const std::string& name, const at::Tensor& out) const;

 private:
  std::shared_ptr<const checkpoint::Reader> reader_;
};

/// For a binding to another language, which has state and optimizers of its own. These are the parts of
/// Engine::step() and Engine::steps(), so that it can act between them. A C++ program needs none of them.
struct Binding {
  /// step() up to and with the update. If it gives a result, end_step() must follow.
  static std::optional<StepResult> update(Engine& engine, const UpdateOptions& options = {});
  /// Together. Makes the save that is wanted, if any, with what `source` gives. Returns whether the process
  /// should now exit with kStoppedExitCode.
  static bool end_step(Engine& engine, const std::function<SaveOptions()>& source);
  /// The program has state of its own. If that is `registered`, end_step()'s source has it.
  static void declare_state(Engine& engine, bool registered);

  /// Together. Goes on with the model and the groups as they now are, and loses no state.
  static void rebuild(Engine& engine, ModelTensors model, const std::vector<ParameterGroup>& groups);
  /// Makes a pass of the program's own call of autograd. `run` must multiply the loss by the scale that it is
  /// given, which is 1 unless `scaled`.
  static void plain_backward(bool scaled, const std::function<void(double scale)>& run);
  /// Afterwards: whether that pass reached this engine. If so, the loss, which may be undefined, is reported.
  static bool count_plain_backward(Engine& engine, const at::Tensor& loss);

  /// What steps() would load before it answers. It is given only once, and only `before_first_batch`.
  static std::optional<std::filesystem::path> recovery_point(const Engine& engine, bool before_first_batch);
  static std::int64_t steps(const Engine& engine);

  /// From now on the engine makes no checkpoint unasked, and reports none; see DelegatedSaves.
  static void delegate_saves(Engine& engine);

  /// The store of the job that `shardrun run` has started, for torch.distributed. Null in any other process.
  static c10::intrusive_ptr<c10d::Store> job_store();
};

/// For a training library whose checkpoints hold more than the engine's. It serves the job's requests itself.
struct DelegatedSaves {
  /// The ranks agree on these at each update.
  static bool is_requested();
  static bool is_overdue();
  static bool is_stopping();

  /// Between these calls a stop waits for the save, however long it takes.
  static void begin_save(std::int64_t step);
  static void end_save(std::int64_t step);
  /// The checkpoint is whole, and the job can continue from it. That serves the requests so far.
  static void report(std::int64_t step, const std::filesystem::path& checkpoint);
  /// The process is about to exit with kStoppedExitCode.
  static void stop();
  /// Under `shardrun run`, rank 0 removes the path if the program succeeds.
  static void remove_after_success(const std::filesystem::path& path);

  /// The last that this command reported before it failed or was stopped, or else an empty path. Unset
  /// unless `shardrun run` has started the process.
  static std::optional<std::string> last_checkpoint();
};

/// For a binding whose programs give the addresses of parameters to kernels. It numbers the scopes itself.
struct Pointers {
  /// Whether the tensor is an engine's parameter, or a view of one.
  static bool is_managed(const at::Tensor& tensor);
  /// Keeps such a tensor's address valid until `scope` ends or the weights change. With `may_write`, what is
  /// written there meanwhile is kept.
  static void use(const at::Tensor& tensor, std::int64_t scope, bool may_write);
  static void end_scope(std::int64_t scope);
  /// The size of the parameters that are gathered for the scope.
  static std::int64_t pinned_bytes(std::int64_t scope);
  /// Between these calls, which nest, other threads wait as they do for an operator on a parameter.
  static void begin_turn();
  static void end_turn();
  /// A compiler traces with `stand_in`, so mixed types must be converted beside it as beside `original`.
  static void trace_as(const at::Tensor& original, const at::Tensor& stand_in);
};

/// Also for a binding: an engine's gradients and optimizer's state, by parameter and slot, as flat fp32
/// tensors. runtime/zero/shard_access.h and engine.h say what each call does, and which ranks must make it.
class ParameterShards {
 public:
  explicit ParameterShards(Engine& engine) : engine_(engine) {}

  bool release_reshaped() const;
  bool frozen(const at::Tensor& parameter) const;
  std::vector<std::string> slots(const at::Tensor& parameter) const;
  /// How many times each has been updated.
  std::vector<std::int64_t> updates(const std::vector<at::Tensor>& parameters) const;
  void set_updates(const at::Tensor& parameter, std::int64_t count) const;

  bool has_gradient(const at::Tensor& parameter) const;
  double gradient_norm(const at::Tensor& parameter, double order) const;
  at::Tensor gather(const at::Tensor& parameter, const std::string& slot) const;
  void wait_for_passes() const;

  bool begin_edit(std::int64_t subject, std::int64_t values) const;
  /// The first element of this rank's piece, and the one after its last.
  std::pair<std::int64_t, std::int64_t> place(const at::Tensor& parameter) const;
  at::Tensor piece(const at::Tensor& parameter, const std::string& slot) const;
  void store(const at::Tensor& parameter, const std::string& slot, const at::Tensor& values) const;
  void remove(const at::Tensor& parameter, const std::string& slot) const;
  void assign(const at::Tensor& parameter, const std::string& slot, const at::Tensor& values) const;
  void drop_gradients(const std::vector<at::Tensor>& parameters) const;
  at::Tensor gather_pieces(const at::Tensor& parameter, const at::Tensor& piece) const;

  double prepare_update(const std::vector<at::Tensor>& parameters) const;
  void publish_update() const;

 private:
  zero::Engine& core() const;
  int index_of(const at::Tensor& parameter) const;

  Engine& engine_;
};

}  // namespace shardrun
