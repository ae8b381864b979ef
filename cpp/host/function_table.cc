#include "host/function_table.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "support/registry.h"

namespace kvffi {
namespace {

using namespace std::string_view_literals;

// Sampling happens in the host's process, even when the model runs on workers.
constexpr std::array kLocal = {"softmax_with_temperature"sv,
                               "apply_logit_bias_inplace"sv,
                               "apply_penalty_inplace"sv,
                               "apply_bitmask_inplace"sv,
                               "gather_probs"sv,
                               "scatter_probs"sv,
                               "verify_drafts"sv};
constexpr std::array kLocalOnGpu = {"multinomial_from_uniform"sv, "argsort_probs"sv,
                                    "sample_with_top_p"sv,        "sampler_take_probs"sv,
                                    "renormalize_by_top_p"sv,     "sampler_verify_draft_tokens"sv};

constexpr std::array kBuiltins = {"kv_state_clear"sv,
                                  "kv_state_add_sequence"sv,
                                  "kv_state_fork_sequence"sv,
                                  "kv_state_remove_sequence"sv,
                                  "kv_state_popn"sv,
                                  "kv_state_begin_forward"sv,
                                  "kv_state_end_forward"sv,
                                  "attention_kv_cache_enable_sliding_window_for_seq"sv,
                                  "attention_kv_cache_commit_accepted_token_tree_nodes"sv,
                                  "attention_kv_cache_get_num_available_pages"sv,
                                  "attention_kv_cache_get_total_sequence_length"sv,
                                  "kv_cache_disagg_prepare_recv"sv,
                                  "kv_cache_disagg_mark_send"sv,
                                  "reshape"sv,
                                  "shape_of"sv,
                                  "tuple_getitem"sv};

// What kvffi supplies on a CPU and on CUDA, under these names with "kvffi." in front, if the model
// does not.
constexpr std::array kSupplied = {"gather_probs"sv, "scatter_probs"sv, "gather_hidden_states"sv,
                                  "scatter_hidden_states"sv, "verify_drafts"sv};

template <size_t N>
bool IsAmong(const std::array<std::string_view, N>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

ffi::Module LoadHere(Workers& workers, ffi::AnyView library, DLDevice device) {
  const auto path = workers.Fetch(library).try_cast<ffi::String>();
  if (!path) Fail(Error::kType, "library must be a path, but is ", library.GetTypeKey());
  if (workers.remote()) return LoadModel(*path, device);
  return workers.Call("kvffi._worker.load_model", *path, device).cast<ffi::Module>();
}

void CheckSplit(const JsonObject& metadata, const char* key, const char* name, int64_t given) {
  const auto compiled = CheckRange(key, metadata.Get<int64_t>(key, 1), 1, INT32_MAX);
  if (compiled != given) {
    Fail(Error::kValue, "the model was compiled with ", name, "=", compiled, ", not ", given);
  }
}

}  // namespace

FunctionTable::FunctionTable(ffi::AnyView library, DLDevice device, ffi::String config,
                             ffi::AnyView session, int64_t shards, int64_t stages)
    : device_(device),
      config_(std::move(config)),
      shards_(shards),
      stages_(stages),
      workers_(Workers::For(session)),
      local_model_(LoadHere(*workers_, library, device)),
      metadata_text_(MetadataText(local_model_)),
      metadata_(Metadata(local_model_)),
      model_(local_model_) {
  JsonObject::Parse("config", std::string(config_));  // raises unless it is a JSON object
  CheckSplit(metadata_, "tensor_parallel_shards", "shards", shards);
  CheckSplit(metadata_, "pipeline_parallel_stages", "stages", stages);
  if (shards * stages != workers_->count()) {
    Fail(Error::kValue, "shards=", shards, " and stages=", stages, " need a session of ",
         shards * stages, " workers, but ",
         workers_->remote() ? Concat("it has ", workers_->count()) : "none was given");
  }
  dispatches_ = stages > 1 && DispatchesStages(workers_->Fetch(library).cast<ffi::String>());
  if (workers_->remote()) model_ = workers_->Call("kvffi._worker.load_model", library, place());
}

ffi::Optional<DLDevice> FunctionTable::place() const {
  if (workers_->remote()) return std::nullopt;
  return device_;
}

ffi::Function FunctionTable::SessionFunction(ffi::AnyView function) const {
  if (function == nullptr) Fail(Error::kType, "expected a function or its name, not None");
  if (!workers_->remote() && function.as<ffi::FunctionObj>() != nullptr) {
    return function.cast<ffi::Function>();
  }
  return ffi::Function::FromPacked(
      [workers = workers_, target = ffi::Any(function)](ffi::PackedArgs args, ffi::Any* result) {
        *result = workers->CallPacked(target, args);
      });
}

ffi::Function FunctionTable::TakingTurns(ffi::Function function) const {
  return ffi::Function::FromPacked(
      [turns = turns_, function = std::move(function)](ffi::PackedArgs args, ffi::Any* result) {
        const std::lock_guard turn(*turns);
        function.CallPacked(args, result);
      });
}

ffi::Optional<ffi::Function> FunctionTable::FromModel(const std::string& name) {
  const bool has_entry = FindFunction(local_model_, name).has_value();
  if (!has_entry && !FindFunction(local_model_, name + "_stage0")) return std::nullopt;
  // MLC-LLM's stages each take only the arguments that they need, which the entry picks for them.
  const ffi::Any function =
      has_entry && dispatches_
          ? workers_->Call("kvffi._worker.entry", model_, name)
          : workers_->Call("kvffi._worker.function", model_, name, shards_, place());
  if (workers_->remote()) return SessionFunction(function);
  return TakingTurns(function.cast<ffi::Function>());
}

ffi::Optional<ffi::Function> FunctionTable::StateConstructor() {
  if (metadata_.Get<std::string>("kv_state_kind", "kv_cache") != "hybrid") {
    // A host may turn a window on in its config.
    const auto window =
        JsonObject::Parse("config", std::string(config_)).Get<int64_t>("sliding_window_size", -1);
    if (window == -1 && metadata_.Get<int64_t>("sliding_window_size", -1) == -1) {
      if (auto function = FromModel("create_flashinfer_paged_kv_cache")) return function;
    }
    if (auto function = FromModel("create_rnn_state")) return function;
  }
  return FromModel("create_tir_paged_kv_cache");
}

ffi::Optional<ffi::Function> FunctionTable::Resolve(const std::string& name) {
  const bool on_cpu = device_.device_type == kDLCPU;
  const bool supplied = (on_cpu || device_.device_type == kDLCUDA) && IsAmong(kSupplied, name);
  if (name == "create_kv_cache") return StateConstructor();
  if (name == "copy_embedding_to_offset") return SessionFunction("kvffi.copy_embedding_to_offset");
  if (name == "send_last_stage_to_worker0") {
    return ffi::Function::FromTyped([workers = workers_, sender = (stages_ - 1) * shards_](
                                        ffi::AnyView value, ffi::Shape shape, DLDataType dtype) {
      if (sender == 0) return ffi::Any(value);
      return workers->Call("kvffi._worker.send_last_stage", sender, value, shape, dtype);
    });
  }
  if (IsAmong(kBuiltins, name)) {
    const ffi::String global = "vm.builtin." + name;
    const auto function = ffi::Function::GetGlobal(global);
    return function && workers_->remote() ? SessionFunction(global) : function;
  }
  if (IsAmong(kLocalOnGpu, name) && on_cpu) return std::nullopt;
  if (IsAmong(kLocal, name) || IsAmong(kLocalOnGpu, name)) {
    if (const auto function = FindFunction(local_model_, name)) return TakingTurns(*function);
    return supplied ? ffi::Function::GetGlobal("kvffi." + name) : std::nullopt;
  }
  const auto function = FromModel(name);
  return !function && supplied ? SessionFunction(ffi::String("kvffi." + name)) : function;
}

ffi::Optional<ffi::Function> FunctionTable::Find(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto known = functions_.find(name);
  if (known != functions_.end()) return known->second;
  return functions_.emplace(name, Resolve(name)).first->second;
}

ffi::Function FunctionTable::Get(const std::string& name) {
  const auto function = Find(name);
  if (!function) Fail(Error::kKey, "the model has no function ", Quote(name));
  return *function;
}

ffi::Any FunctionTable::LoadParams(ffi::AnyView folder) {
  // It calls the model, for its metadata and to prepare weights.
  std::unique_lock turn(*turns_, std::defer_lock);
  if (!workers_->remote()) turn.lock();
  return workers_->Call("kvffi._worker.load_params", model_, folder, place());
}

ffi::Any FunctionTable::Empty(const ffi::Shape& shape, DLDataType dtype, bool worker0_only) {
  return workers_->Call("kvffi._worker.empty", shape, dtype, worker0_only, place());
}

ffi::Any FunctionTable::CopyToWorker0(const ffi::Tensor& array, const std::string& key,
                                      const ffi::Shape& max_shape, bool local_only) {
  TensorArg("array", array).OnCpu().Contiguous();
  const bool local = local_only || !workers_->remote();
  const DLDataType dtype = array.dtype();
  const ffi::Shape shape = array.shape();

  const std::lock_guard lock(mutex_);
  const auto known = buffers_.find({key, local});
  Buffer buffer = known != buffers_.end() ? known->second : Buffer{nullptr, max_shape, dtype};
  if (dtype != buffer.dtype) {
    Fail(Error::kType, "the buffer ", Quote(key), " holds ", buffer.dtype, ", not ", dtype,
         "; use another key");
  }
  if (TensorBytes(shape, dtype) > TensorBytes(buffer.shape, dtype)) {
    Fail(Error::kValue, "an array of shape ", ShapeText(shape), " does not fit the buffer ",
         Quote(key), ", which is reserved as ", ShapeText(buffer.shape));
  }
  if (known == buffers_.end()) {
    buffer.tensor =
        local ? EmptyOnDevice(max_shape, dtype, device_) : Empty(max_shape, dtype, false);
    buffers_.emplace(std::pair(key, local), buffer);
  }

  constexpr const char* kView = "runtime.TVMTensorCreateView";
  if (local) {
    const auto view = RuntimeFunction(kView)(buffer.tensor, shape, dtype, 0).cast<ffi::Tensor>();
    CopyTensor(array, view);
    return view;
  }
  ffi::Any view = workers_->Call(kView, buffer.tensor, shape, dtype, 0);
  workers_->CopyToWorker0(array, view);
  return view;
}

void FunctionTable::DebugCallFuncOnAllWorkers(const ffi::String& name,
                                              const ffi::Optional<ffi::String>& text) {
  if (text) {
    workers_->Call(name, *text);
  } else {
    workers_->Call(name);
  }
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<FunctionTable>();  // NOLINT(bugprone-unused-raii)
  GlobalDef()
      .def("kvffi.function_table.create",
           [](ffi::AnyView library, DLDevice device, ffi::String config, ffi::AnyView session,
              int64_t shards, int64_t stages) {
             return ffi::ObjectRef(ffi::make_object<FunctionTable>(
                 library, device, std::move(config), session, shards, stages));
           })
      .def_method("kvffi.function_table.metadata", &FunctionTable::metadata)
      .def_method("kvffi.function_table.config", &FunctionTable::config)
      .def_method("kvffi.function_table.contains", &FunctionTable::Contains)
      .def_method("kvffi.function_table.get", &FunctionTable::Get)
      .def_method("kvffi.function_table.load_params", &FunctionTable::LoadParams)
      .def_method("kvffi.function_table.empty", &FunctionTable::Empty)
      .def_method("kvffi.function_table.copy_to_worker0", &FunctionTable::CopyToWorker0)
      .def_method("kvffi.function_table.from_worker0", &FunctionTable::FromWorker0)
      .def_method("kvffi.function_table.debug_call_func_on_all_workers",
                  &FunctionTable::DebugCallFuncOnAllWorkers)
      .def_method("kvffi.function_table.session_function", &FunctionTable::SessionFunction);
}

}  // namespace kvffi
