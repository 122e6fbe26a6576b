// shardrun._native: the C++ API as it stands. shardrun/_native.pyi gives its types.

#include "shardrun/binding.h"

#include <dlfcn.h>
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include "profiler_inputs.h"
#include "shardrun/init_shards.h"
#include "shardrun/threads.h"

namespace shardrun {
namespace {

namespace py = pybind11;

/// For a call that may wait for other ranks, or run autograd.
using Blocks = py::call_guard<py::gil_scoped_release, threads::Turn>;
/// For a call that waits for no rank. It needs its turn too, since another thread may rebuild the engine.
using Brief = py::call_guard<threads::Turn>;

/// Python refreshes this before the engine looks. A callback would need the interpreter, which an
/// engine may outlive.
struct Buffers {
  std::vector<NamedTensor> tensors;
};

void translate_torch_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (python_error& raised) {
    raised.restore();
  }
}

void bind_errors(py::module_& module) {
  py::register_local_exception_translator(&translate_torch_error);
  const auto& error = py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_local_exception<PeerError>(module, "PeerError", error);
  py::register_local_exception<InputError>(module, "InputError",
                                           py::make_tuple(error, py::handle(PyExc_ValueError)));
}

void bind_world(py::module_& module) {
  py::class_<World>(module, "World")
      .def_readonly("rank", &World::rank)
      .def_readonly("size", &World::size)
      .def_readonly("local_rank", &World::local_rank)
      .def_property_readonly("device", [](const World& world) { return world.device; });
  module.def(
      "join",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, std::optional<c10::Device> device,
         std::chrono::seconds timeout) {
        return join(store, {.rank = rank, .size = size, .device = device, .timeout = timeout});
      },
      Blocks());
  module.def("barrier", &barrier, Blocks());
  module.def("job_store", &Binding::job_store, Blocks());
  module.attr("STOPPED_EXIT_CODE") = kStoppedExitCode;
}

void bind_init_shards(py::module_& module) {
  module.def("begin_init", &init_shards::begin, Blocks());
  module.def("end_init", &init_shards::end);
  module.def("init_is_active", &init_shards::active);
  module.def("offer_to_init", &init_shards::offer, Blocks());
  module.def("is_init_sharded", &init_shards::contains);
  module.def("is_init_held", &init_shards::is_held);
  module.def("keep_whole", &init_shards::keep_whole, Blocks());
}

void bind_delegated_saves(py::module_& module) {
  py::class_<DelegatedSaves>(module, "DelegatedSaves")
      .def_static("is_requested", &DelegatedSaves::is_requested)
      .def_static("is_overdue", &DelegatedSaves::is_overdue)
      .def_static("is_stopping", &DelegatedSaves::is_stopping)
      .def_static("begin_save", &DelegatedSaves::begin_save)
      .def_static("end_save", &DelegatedSaves::end_save)
      .def_static("report", &DelegatedSaves::report, Blocks())
      .def_static("stop", &DelegatedSaves::stop, Blocks())
      .def_static("remove_after_success", &DelegatedSaves::remove_after_success)
      .def_static("last_checkpoint", &DelegatedSaves::last_checkpoint);
}

void bind_config(py::module_& module) {
  py::class_<OptimizerConfig>(module, "OptimizerConfig")
      .def(py::init<const OptimizerConfig&>())
      .def_readwrite("beta1", &OptimizerConfig::beta1)
      .def_readwrite("beta2", &OptimizerConfig::beta2)
      .def("set", &OptimizerConfig::set)
      .def("hyperparameters", &OptimizerConfig::hyperparameters);
  module.def("torch_optimizers", &config::torch_optimizers);
  py::class_<Config>(module, "Config")
      .def(py::init<const std::string&, std::optional<std::int64_t>>(), Blocks())
      .def_property_readonly("stage", &Config::stage)
      .def_property_readonly("dtype", &Config::dtype)
      .def_property_readonly("micro_batch", &Config::micro_batch)
      .def_property_readonly("accumulation_steps", &Config::accumulation_steps)
      .def_property_readonly("optimizer", &Config::optimizer)
      .def_property_readonly("has_scheduler", &Config::has_scheduler)
      .def_property_readonly("drop_last", &Config::drop_last);
}

void bind_tensors(py::module_& module) {
  py::class_<NamedTensor>(module, "NamedTensor")
      .def(py::init<std::string, at::Tensor>())
      .def_readonly("name", &NamedTensor::name)
      .def_readonly("tensor", &NamedTensor::tensor);
  py::class_<Buffers, std::shared_ptr<Buffers>>(module, "Buffers")
      .def(py::init<>())
      .def_readwrite("tensors", &Buffers::tensors);
  py::class_<ParameterGroup>(module, "ParameterGroup")
      .def(py::init<std::vector<at::Tensor>, OptimizerConfig>());
  py::class_<GatheredParameters>(module, "GatheredParameters")
      .def(py::init<const std::vector<at::Tensor>&, std::optional<int>>(), Blocks())
      .def("end", &GatheredParameters::end, Blocks())
      .def("abandon", &GatheredParameters::abandon, Blocks());
  module.def("placeholder", &placeholder);
  module.def("is_paged", &is_paged);
  // These take the engines' lock themselves, as operators do.
  using WithoutInterpreter = py::call_guard<py::gil_scoped_release>;
  module.def("is_managed", &Pointers::is_managed);
  module.def("use_pointer", &Pointers::use, WithoutInterpreter());
  module.def("end_pointer_scope", &Pointers::end_scope, WithoutInterpreter());
  module.def("pinned_bytes", &Pointers::pinned_bytes);
  module.def("begin_kernel_turn", &Pointers::begin_turn);
  module.def("end_kernel_turn", &Pointers::end_turn);
  module.def("trace_as", &Pointers::trace_as);
  module.def("show_profiler_stand_ins", &show_profiler_stand_ins);
}

/// Some of PyTorch's calls, such as slicing, keep the interpreter lock while their operators run.
void wait_without_interpreter(c10::function_ref<void()> wait) {
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return wait();
  // No guard's destructor may take the lock back, since that ends a daemon thread by unwinding it.
  PyThreadState* state = PyEval_SaveThread();
  wait();
  PyEval_RestoreThread(state);
}

void bind_threads(py::module_& module) {
  struct Scope {
    std::unique_ptr<threads::Turn> turn;
  };
  py::class_<Scope>(module, "Turn")
      .def(py::init<>())
      .def("__enter__", [](Scope& scope) { scope.turn = std::make_unique<threads::Turn>(); })
      .def("__exit__", [](Scope& scope, const py::args& /*exception*/) { scope.turn.reset(); });
  threads::set_waiting(&wait_without_interpreter);
  module.def("guard_this_thread", &guard_this_thread);
  module.attr("INTERCEPTOR_KEY") = static_cast<int>(threads::interceptor_key());
  module.def("stop_other_threads", &threads::stop_others);
}

ModelTensors model_of(std::vector<NamedTensor> parameters, const std::shared_ptr<Buffers>& buffers,
                      std::vector<at::Tensor> with_gradients) {
  return {.parameters = std::move(parameters),
          .buffers = [buffers] { return buffers->tensors; },
          .with_gradients = std::move(with_gradients)};
}

std::unique_ptr<Engine> make_engine(ModelTensors model, const Config& config,
                                    std::vector<ParameterGroup> groups) {
  const py::gil_scoped_release released;
  return std::make_unique<Engine>(std::move(model), config, std::move(groups));
}

py::dict as_bytes(const Attachments& attachments) {
  py::dict files;
  for (const auto& [name, bytes] : attachments) files[name.c_str()] = py::bytes(bytes);
  return files;
}

py::object load(Engine& engine, const std::filesystem::path& path, LoadOptions options,
                const std::string& automatic_folder, const py::function& inspect,
                const std::optional<py::function>& foreign) {
  options.automatic_folder = automatic_folder;
  if (foreign) {
    options.foreign = [&](ForeignCheckpoint& described) {
      const py::gil_scoped_acquire acquired;
      try {
        described = (*foreign)().cast<ForeignCheckpoint>();
      } catch (const py::error_already_set& error) {
        // The other ranks learn the message of an InputError.
        if (error.matches(PyExc_ValueError)) throw InputError("{}", std::string(py::str(error.value())));
        throw;
      }
    };
  }
  options.inspect = [&](const Attachments& attachments) {
    const py::gil_scoped_acquire acquired;
    inspect(as_bytes(attachments));
  };
  std::optional<LoadedCheckpoint> loaded;
  {
    const py::gil_scoped_release released;
    loaded = engine.load_checkpoint(path, options);
  }
  if (!loaded) return py::none();
  return py::make_tuple(loaded->path, py::bytes(loaded->rank_state));
}

void bind_checkpoints(py::module_& module) {
  py::class_<ForeignCheckpoint::Parameter>(module, "ForeignParameter")
      .def(py::init<std::string, std::vector<std::int64_t>, std::vector<std::string>, std::int64_t>());
  py::class_<ForeignCheckpoint>(module, "ForeignCheckpoint")
      .def(py::init<std::vector<ForeignCheckpoint::Parameter>, decltype(ForeignCheckpoint::read),
                    std::int64_t, std::int64_t, std::int64_t, double, int, std::int64_t>());
  py::class_<SavedWeights>(module, "SavedWeights")
      .def(py::init<const std::filesystem::path&>(), py::call_guard<py::gil_scoped_release>())
      .def("shapes", &SavedWeights::shapes)
      .def("attachments", [](const SavedWeights& saved) { return as_bytes(saved.attachments()); })
      .def("read", &SavedWeights::read, py::call_guard<py::gil_scoped_release>());
}

void bind_shards(py::module_& module) {
  py::class_<ParameterShards>(module, "ParameterShards")
      .def(py::init<Engine&>(), py::keep_alive<1, 2>())
      .def("release_reshaped", &ParameterShards::release_reshaped, Blocks())
      .def("frozen", &ParameterShards::frozen, Brief())
      .def("slots", &ParameterShards::slots, Brief())
      .def("updates", &ParameterShards::updates, Brief())
      .def("set_updates", &ParameterShards::set_updates, Brief())
      .def("has_gradient", &ParameterShards::has_gradient, Blocks())
      .def("gradient_norm", &ParameterShards::gradient_norm, Blocks())
      .def("gather", &ParameterShards::gather, Blocks())
      .def("wait_for_passes", &ParameterShards::wait_for_passes, Brief())
      .def("begin_edit", &ParameterShards::begin_edit, Blocks())
      .def("place", &ParameterShards::place, Brief())
      .def("piece", &ParameterShards::piece, Blocks())
      .def("store", &ParameterShards::store, Blocks())
      .def("remove", &ParameterShards::remove, Blocks())
      .def("assign", &ParameterShards::assign, Blocks())
      .def("drop_gradients", &ParameterShards::drop_gradients, Blocks())
      .def("gather_pieces", &ParameterShards::gather_pieces, Blocks())
      .def("prepare_update", &ParameterShards::prepare_update, Blocks())
      .def("publish_update", &ParameterShards::publish_update, Blocks());
}

/// These two are repeated in runtime/hosted/python_call.h.
using Packet = std::pair<std::string, std::map<std::string, at::Tensor>>;
using Python = std::function<Packet(const Packet&)>;

/// Runs worker/python_main.cpp, which is a library so that other programs need not load it.
int run_worker(const std::filesystem::path& library, const std::vector<std::string>& words,
               const Python& python) {
  void* loaded = ::dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = loaded != nullptr ? ::dlsym(loaded, "shardrun_run_worker") : nullptr;
  if (entry == nullptr) throw Error("cannot load the worker: {}; install shardrun again", ::dlerror());
  const py::gil_scoped_release released;
  return reinterpret_cast<int (*)(const std::vector<std::string>&, const Python&)>(entry)(words, python);
}

void bind_engine(py::module_& module) {
  py::class_<StepResult>(module, "StepResult")
      .def_readonly("grad_norm", &StepResult::grad_norm)
      .def_readonly("skipped", &StepResult::skipped);
  py::class_<SaveOptions>(module, "SaveOptions")
      .def(py::init<Attachments, std::int64_t, std::string, std::optional<std::filesystem::path>, bool>());
  py::class_<LoadOptions>(module, "LoadOptions")
      .def(py::init<>())
      .def_readwrite("training_state", &LoadOptions::training_state)
      .def_readwrite("strict", &LoadOptions::strict)
      .def_readwrite("optimizer_state", &LoadOptions::optimizer_state)
      .def_readwrite("schedule", &LoadOptions::schedule)
      .def_readwrite("other_optimizers", &LoadOptions::other_optimizers);
  py::class_<UpdateOptions>(module, "UpdateOptions")
      .def(py::init<std::function<double()>, std::vector<at::Tensor>>());
  py::class_<ModelTensors>(module, "ModelTensors").def(py::init(&model_of));
  module.def("plain_backward", &Binding::plain_backward, Blocks());
  py::class_<Engine>(module, "Engine")
      .def(py::init(&make_engine))
      .def("rebuild", &Binding::rebuild, Blocks())
      .def(
          "count_plain_backward",
          [](Engine& engine, const std::optional<at::Tensor>& loss) {
            return Binding::count_plain_backward(engine, loss.value_or(at::Tensor()));
          },
          Brief())
      .def("backward", &Engine::backward, Blocks())
      .def("end_forward", &Engine::end_forward, Blocks())
      .def("update", &Binding::update, Blocks())
      .def("end_step", &Binding::end_step, Blocks())
      .def("declare_state", &Binding::declare_state, Brief())
      .def("delegate_saves", &Binding::delegate_saves, Brief())
      .def("recovery_point", &Binding::recovery_point, Brief())
      .def("should_save", &Engine::should_save, Brief())
      .def("should_stop", &Engine::should_stop, Brief())
      .def("zero_grad", &Engine::zero_grad, Blocks())
      .def("at_boundary", &Engine::at_boundary, Brief())
      .def("set_boundary", &Engine::set_boundary, Brief())
      .def("set_accumulation_steps", &Engine::set_accumulation_steps, Brief())
      .def("set_max_grad_norm", &Engine::set_max_grad_norm, Brief())
      .def("set_groups",
           [](Engine& engine, std::vector<OptimizerConfig> groups) { engine.groups() = std::move(groups); })
      .def("scheduled_groups", &Engine::scheduled_groups, Brief())
      .def("steps", &Binding::steps, Brief())
      .def("skipped_steps", &Engine::skipped_steps, Brief())
      .def("loss_scale", &Engine::loss_scale, Brief())
      .def("save_checkpoint", &Engine::save_checkpoint, Blocks())
      .def("load_checkpoint", &load)
      .def("full_state_dict", &Engine::full_state_dict, Blocks())
      .def("read", &Engine::read, Blocks())
      .def("write", &Engine::write, Blocks())
      .def("close", &Engine::close, Blocks());
}

}  // namespace
}  // namespace shardrun

PYBIND11_MODULE(_native, module) {
  pybind11::module_::import("torch");
  shardrun::bind_errors(module);
  shardrun::bind_world(module);
  shardrun::bind_init_shards(module);
  shardrun::bind_delegated_saves(module);
  shardrun::bind_config(module);
  shardrun::bind_tensors(module);
  shardrun::bind_threads(module);
  shardrun::bind_engine(module);
  shardrun::bind_checkpoints(module);
  shardrun::bind_shards(module);
  module.def("run_worker", &shardrun::run_worker);
}
