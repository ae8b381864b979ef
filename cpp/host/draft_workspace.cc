// DraftTokenWorkspaceManager: rows that hold draft tokens' probabilities until they are verified.
#include <tvm/ffi/container/array.h>

#include <mutex>
#include <numeric>
#include <vector>

#include "host/function_table.h"
#include "support/fork.h"
#include "support/registry.h"

namespace kvffi {
namespace {

class DraftTokenWorkspaceManager : public ffi::Object {
 public:
  DraftTokenWorkspaceManager(int64_t max_num_tokens, int64_t vocab_size, int64_t hidden_size,
                             DLDataType hidden_dtype, DLDevice device, ffi::AnyView table)
      : vocab_size_(CheckRange("vocab_size", vocab_size, 1, INT32_MAX)),
        hidden_size_(CheckRange("hidden_size", hidden_size, 1, INT32_MAX)),
        hidden_dtype_(hidden_dtype),
        device_(device),
        table_(table),
        references_(CheckRange("max_num_tokens", max_num_tokens, 1, kMaxSlots)),
        free_(max_num_tokens) {
    if (table != nullptr && table.as<FunctionTable>() == nullptr) {
      Fail(Error::kType, "function_table must be a FunctionTable, but is ", table.GetTypeKey());
    }
    std::iota(free_.begin(), free_.end(), 0);
  }

  // draft_probs, draft_probs_storage, and draft_hidden_states_storage or None.
  ffi::Array<ffi::Any> AllocWorkspace(bool require_hidden_states) const {
    const ffi::Shape probs = {std::ssize(references_), vocab_size_};
    const ffi::Shape hidden = {std::ssize(references_), hidden_size_};
    ffi::Any hidden_states;
    if (require_hidden_states && table_ != nullptr) {
      hidden_states = table_.cast<FunctionTable*>()->Empty(hidden, hidden_dtype_, false);
    } else if (require_hidden_states) {
      hidden_states = EmptyOnDevice(hidden, hidden_dtype_, device_);
    }
    return {EmptyOnDevice(probs, kFloat32, device_), EmptyOnDevice(probs, kFloat32, device_),
            hidden_states};
  }

  ffi::Shape AllocSlots(int64_t count, const ffi::Optional<ffi::Shape>& references) {
    CheckRange("the number of slots", count, 1, INT64_MAX);
    if (references) {
      if (std::ssize(*references) != count) {
        Fail(Error::kValue, "initial_ref_count must have ", count, " entries, but has ",
             std::ssize(*references));
      }
      for (const int64_t n : *references) CheckRange("a reference count", n, 1, INT64_MAX);
    }
    const std::lock_guard lock(mutex_);
    if (count > std::ssize(free_)) {
      Fail(Error::kCacheFull, count, " slots were asked for, but ", free_.size(), " of ",
           references_.size(), " are free; free some, or raise max_num_tokens");
    }
    ffi::Shape slots(free_.rbegin(), free_.rbegin() + count);
    free_.resize(free_.size() - count);
    for (int64_t i = 0; i < count; ++i) references_[slots[i]] = references ? (*references)[i] : 1;
    return slots;
  }

  void FreeSlots(const ffi::Shape& slots) {
    const std::lock_guard lock(mutex_);
    for (const int64_t slot : slots) {
      if (slot < 0 || slot >= std::ssize(references_)) {
        Fail(Error::kKey, "there is no slot ", slot, "; they run from 0 to ",
             references_.size() - 1);
      }
    }
    const size_t were_free = free_.size();
    for (size_t i = 0; i < slots.size(); ++i) {
      if (references_[slots[i]] == 0) {
        for (size_t undone = 0; undone < i; ++undone) ++references_[slots[undone]];
        free_.resize(were_free);
        Fail(Error::kValue, "slot ", slots[i], " is freed more often than it has references");
      }
      if (--references_[slots[i]] == 0) free_.push_back(slots[i]);
    }
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    references_.assign(references_.size(), 0);
    free_.resize(references_.size());
    std::iota(free_.begin(), free_.end(), 0);
  }

  int64_t NumFreeSlots() {
    const std::lock_guard lock(mutex_);
    return std::ssize(free_);
  }

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi.DraftTokenWorkspaceManager", DraftTokenWorkspaceManager,
                                    ffi::Object);

 private:
  static constexpr int64_t kMaxSlots = int64_t{1} << 24;

  int64_t vocab_size_;
  int64_t hidden_size_;
  DLDataType hidden_dtype_;
  DLDevice device_;
  ffi::Any table_;

  std::mutex mutex_;
  std::vector<int64_t> references_;  // by slot
  std::vector<int64_t> free_;        // a stack, whose capacity holds every slot
  ForkGuard fork_guard_{mutex_};
};

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  using Manager = DraftTokenWorkspaceManager;
  ffi::reflection::ObjectDef<Manager>();  // NOLINT(bugprone-unused-raii)
  // Trailing arguments are optional, since Relax has no easy way to write None or a device.
  GlobalDef()
      .def_packed(
          "kvffi.draft.create",
          [](ffi::PackedArgs args, ffi::Any* result) {
            if (args.size() < 3 || args.size() > 6) {
              Fail(Error::kType, "expected 3 to 6 arguments, but got ", args.size());
            }
            *result = ffi::ObjectRef(ffi::make_object<Manager>(
                args[0].cast<int64_t>(), args[1].cast<int64_t>(), args[2].cast<int64_t>(),
                args.size() > 3 ? args[3].cast<DLDataType>() : ToDLDataType(Dtype::kFloat16),
                args.size() > 4 ? args[4].cast<DLDevice>() : kCpu,
                args.size() > 5 ? args[5] : ffi::AnyView()));
          })
      .def_packed("kvffi.draft.alloc_slots",
                  [](ffi::PackedArgs args, ffi::Any* result) {
                    if (args.size() < 2 || args.size() > 3 || args[0] == nullptr) {
                      Fail(Error::kType, "expected a manager, a count and optional references");
                    }
                    const ffi::AnyView references = args.size() > 2 ? args[2] : ffi::AnyView();
                    *result = args[0].cast<Manager*>()->AllocSlots(
                        args[1].cast<int64_t>(), references.cast<ffi::Optional<ffi::Shape>>());
                  })
      .def_method("kvffi.draft.alloc_workspace", &Manager::AllocWorkspace)
      .def_method("kvffi.draft.free_slots", &Manager::FreeSlots)
      .def_method("kvffi.draft.clear", &Manager::Clear)
      .def_method("kvffi.draft.num_free_slots", &Manager::NumFreeSlots);
}

}  // namespace kvffi
