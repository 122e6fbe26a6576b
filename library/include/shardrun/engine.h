#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardrun/config.h"
#include "shardrun/world.h"

namespace torch::nn {
class Module;
}

namespace shardrun {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// All that the engine sees of a model.
struct ModelTensors {
  /// Best in the order of their first use. A tied parameter comes once under each of its names. Each
  /// keeps its identity, moves to the job's device and compute type, and takes rank 0's values. A complex
  /// one stays complex64. Integer ones are left as they are, and saved like buffers.
  std::vector<NamedTensor> parameters;
  /// Optional: the buffers that a checkpoint should hold, as they are now. Rank 0's are saved, and are
  /// copied to the other ranks at the start.
  std::function<std::vector<NamedTensor>()> buffers;
  /// Optional: parameters that are in no group, but whose gradients are to be kept all the same.
  std::vector<at::Tensor> with_gradients;
};

struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  /// All groups have the same kind.
  OptimizerConfig optimizer;
};

struct StepResult {
  /// Before clipping; not finite in a skipped step.
  double grad_norm = 0;
  /// The scale that this step's gradients had.
  double loss_scale = 1;
  bool skipped = false;
};

/// Small files that travel with a checkpoint, by name. `shardrun export` needs config.json among them.
using Attachments = std::map<std::string, std::string>;

struct LoadedCheckpoint {
  std::filesystem::path path;
  Attachments attachments;
  /// What this rank gave in SaveOptions, if the training state was loaded.
  std::string rank_state;
};

struct SaveOptions {
  /// Rank 0's are used.
  Attachments attachments;
  /// How many checkpoints to keep in the folder; 0 keeps all.
  std::int64_t keep = 0;
  /// Each rank's own, such as the state of its random numbers. PyTorch's generators are saved anyway.
  std::string rank_state;
  /// Where the engine's own saves go from now on, if not in this folder. Empty leaves that as it is.
  std::optional<std::filesystem::path> automatic_folder;
  /// Leaves out the parameters that have never trained. The model that loads it must have them already.
  bool without_frozen = false;
};

struct ForeignCheckpoint;

struct LoadOptions {
  /// False loads the weights and buffers alone, and leaves the optimizer and the counters as they are.
  bool training_state = true;
  /// False passes over names that only the model or only the checkpoint has.
  bool strict = true;
  /// As in SaveOptions. Loading one named checkpoint, or the weights alone, changes nothing.
  std::optional<std::filesystem::path> automatic_folder;
  /// Parts of the training state. False leaves the moments and the loss scale, or the position of the
  /// configuration's schedule, as they are.
  bool optimizer_state = true;
  bool schedule = true;
  /// Also loads the state that an optimizer of the program's own has saved.
  bool other_optimizers = false;
  /// Sees the attachments before anything is loaded, and may throw.
  std::function<void(const Attachments&)> inspect;
  /// For a binding that reads another trainer's files. It describes them, in place of what is at the path.
  /// If it throws on any rank, nothing is loaded on any.
  std::function<void(ForeignCheckpoint&)> foreign;
};

/// Of a process that has saved because it was asked to stop.
inline constexpr int kStoppedExitCode = 75;

/// Trains any model at any ZeRO stage. The model is called as before, on any thread.
///
/// Ranks may take different paths through it, make different numbers of passes, and use c10d's collectives
/// anywhere. Calls marked "together" block until every rank has made them; ranks that make different ones
/// get an Error that says so. Several engines may live at once, if all ranks create them in one order.
class Engine {
 public:
  /// Together. A parameter that is in no group, or needs no gradient, is frozen. With no groups, the
  /// configuration's optimizer trains all the others; with neither, the model can only be evaluated.
  /// An earlier engine of any of the parameters is closed.
  Engine(ModelTensors model, const Config& config, std::vector<ParameterGroup> groups = {});
  /// The same, and moves the buffers to the device too, with their values. The module must outlive it.
  Engine(torch::nn::Module& module, const Config& config, std::vector<ParameterGroup> groups = {});
  Engine(Engine&&) noexcept;
  /// Waits for nobody. The shards stay, for the other ranks' sake, until the next engine is made.
  ~Engine();

  const Config& config() const;
  /// Moves a tensor to the device and, if it is floating-point, to the compute type.
  at::Tensor cast(const at::Tensor& input) const;

  /// Adds the gradient of a scalar loss, divided by the accumulation steps unless `divide` is false. A
  /// step's gradient is the mean over the ranks.
  void backward(const at::Tensor& loss, bool divide = true, bool retain_graph = false);
  /// Optional, after a forward pass that has no backward: it helps to gather ahead in the next.
  void end_forward();
  /// Counts a micro-step. At an accumulation boundary, together: clips, updates and clears the gradient. It
  /// then saves, if the job's user, a signal or the clock wants that, where the program last loaded or saved
  /// or else in the log folder. For a stop it goes on to exit the process with kStoppedExitCode.
  std::optional<StepResult> step();
  /// Whether a checkpoint is wanted, or a stop. After a step, all ranks get the same answer. A program that
  /// asks may save, and leave its loop, by itself; if it does not, the next step does.
  bool should_save() const;
  bool should_stop() const;
  /// Says what the program's own state is, for the checkpoints that step() saves. All ranks call `source`.
  /// Without it, a program that uses attachments cannot continue from those, so they go to a subfolder.
  void register_state(std::function<SaveOptions()> source);
  /// Drops the gradient, unless step() has already counted part of it towards an update.
  void zero_grad();

  /// Whether the next step() updates. A value set here holds until it is unset, in place of the count.
  bool at_boundary() const;
  void set_boundary(std::optional<bool> boundary);
  void set_accumulation_steps(std::int64_t steps);
  /// 0 turns clipping off.
  void set_max_grad_norm(double norm);

  /// Each group's settings, which may be changed between steps, except in kind or in having a momentum.
  std::vector<OptimizerConfig>& groups();
  /// What the next update will use: groups() under the configuration's scheduler, if it has one.
  std::vector<OptimizerConfig> scheduled_groups() const;
  /// Updates so far, with the skipped ones. Under `shardrun run`, a program that asks on every rank before
  /// its first backward() is taken to count by this, and after a restart or a stop it is recovered here.
  std::int64_t steps() const;
  std::int64_t skipped_steps() const;
  double loss_scale() const;

  /// Together. Writes FOLDER/checkpoint-STEP, and returns that path once it is whole.
  std::filesystem::path save_checkpoint(const std::filesystem::path& folder, const SaveOptions& options = {});
  /// Together. Takes a checkpoint, or a folder's newest good one. Unset if there is none at all.
  std::optional<LoadedCheckpoint> load_checkpoint(const std::filesystem::path& path,
                                                  const LoadOptions& options = {});

  /// Together. Copies of the parameters (fp32) and of rank 0's buffers, on the CPU, under all their names.
  /// With `only_on`, the other ranks get nothing.
  std::vector<NamedTensor> full_state_dict(std::optional<int> only_on = {});
  /// Together. A whole fp32 copy on the CPU of a parameter's "master", its unscaled "gradient" before
  /// clipping, or a moment such as "exp_avg". Undefined if it has none.
  at::Tensor read(const at::Tensor& parameter, const std::string& slot = "master");
  /// Together. Sets a parameter's master or a moment to rank 0's values, in full precision.
  void write(const at::Tensor& parameter, const at::Tensor& values, const std::string& slot = "master");

  /// Together. Frees the engine's memory. At stage 3 the parameters are left whole if `keep_weights`, and
  /// otherwise unusable. Any later call but this one throws.
  void close(bool keep_weights = true);

 private:
  friend struct Binding;
  friend class ParameterShards;
  class State;
  State& state() const;

  std::shared_ptr<State> state_;
};

/// A parameter with a shape and no values, which takes no memory. Give it to an Engine, and fill it with
/// write() or load_checkpoint() before the first pass.
at::Tensor placeholder(at::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);

/// Whether the tensor is a stage 3 parameter, or a view of one, and not now in a GatheredParameters. Its
/// memory is there only while an operator runs; clone() gives its values.
bool is_paged(const at::Tensor& tensor);

/// Has the mixed types in this thread's operators converted from now on. Otherwise that begins with its first
/// use of a parameter or an engine.
void guard_this_thread();

/// While it lives, the parameters are whole on this rank, for access through pointers. Changes are kept.
/// Tensors that no engine has are passed over.
class GatheredParameters {
 public:
  /// With `modifier_rank`, only that rank's changes count, and all ranks end the scope together.
  explicit GatheredParameters(const std::vector<at::Tensor>& parameters,
                              std::optional<int> modifier_rank = {});
  GatheredParameters(const GatheredParameters&) = delete;
  GatheredParameters& operator=(const GatheredParameters&) = delete;
  /// Calls end(), or abandon() when an exception passes.
  ~GatheredParameters() noexcept(false);

  void end();
  /// Drops the changes, and waits for nobody.
  void abandon();

 private:
  struct Scope;
  std::unique_ptr<Scope> scope_;
};

}  // namespace shardrun
