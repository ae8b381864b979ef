// Where a function table's calls run: in this process, or on every worker of a Disco session.
#pragma once

#include <tvm/ffi/function.h>

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "host/runtime.h"

namespace kvffi {

class Workers {
 public:
  // `session` is a Disco session, or None for this process.
  explicit Workers(ffi::AnyView session);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // The one instance that all users of a session share, so that their calls take turns.
  static std::shared_ptr<Workers> For(ffi::AnyView session);

  bool remote() const { return session_ != nullptr; }
  int64_t count() const { return count_; }

  // Calls a function, a global function's name or a reference to a function, and waits for it.
  // An error on any worker is raised here. A number comes back as worker 0's, and any other result
  // as a reference.
  ffi::Any CallPacked(ffi::AnyView function, ffi::PackedArgs args);

  template <typename... Args>
  ffi::Any Call(ffi::AnyView function, const Args&... args) {
    std::array<ffi::AnyView, sizeof...(Args)> views = {ffi::AnyView(args)...};
    return CallPacked(function, ffi::PackedArgs(views.data(), sizeof...(Args)));
  }

  // A worker's value. Worker 0's is not copied: in every kind of session it is a thread of this
  // process.
  ffi::Any Fetch(ffi::AnyView value, int64_t rank = 0);

  void CopyToWorker0(const ffi::Tensor& source, ffi::AnyView target);

  // Shuts the session down. Later calls raise, where Disco would wait for ever.
  void Close();

 private:
  struct Outcome {
    ffi::Any result;
    ffi::Optional<ffi::Error> error;
  };

  Outcome Run(ffi::AnyView function, ffi::PackedArgs args);
  void CheckAlive() const;
  void CheckOwn(ffi::AnyView value) const;
  void Keep(const ffi::ObjectRef& reference);
  void DropUnused();

  ffi::Any session_;
  ffi::Any guarded_call_;
  ffi::Any take_error_;
  int64_t count_ = 1;
  std::mutex mutex_;  // a session's channels carry one conversation at a time
  std::string lost_;  // why the session can no longer be used
  // The references that calls have returned. The end of one writes to the channels, so it must
  // come under the lock, and not on whichever thread let go last.
  std::vector<ffi::ObjectRef> issued_;
};

}  // namespace kvffi
